"""How often is a planted segment found, and how often one that is not there?

Run as `python -m benchmarks.segments FOLDER`, where the folder has the public tables. Inputs and
scores are real. Outcomes are drawn from the scores, so that nothing but the planted rule is off.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.special import expit, logit

from benchmarks.input_faults import TUNED_ON, UNTOUCHED, Case, load_case
from benchmarks.tables import print_header, print_row
from calibmon.causes.segments import Outcomes, find_segments

ROWS, SHARE, SHIFT = 20_000, 0.05, 0.7
TRIALS = 50
CLEAR = 6  # standard errors, for one who knows the rule


def planted_rule(rows: pd.DataFrame, conditions: int, random: np.random.Generator) -> np.ndarray:
    """Return the rows of a random rule that 4.5 to 5.5% of them meet."""
    while True:
        meets = np.ones(len(rows), bool)
        for name in random.choice(rows.columns, conditions, replace=False):
            cells = rows[name]
            value = cells.iloc[random.integers(len(cells))]
            if is_numeric_dtype(cells):
                own = cells >= value if random.random() < 0.5 else cells <= value
            else:
                own = cells == value
            # Each condition must narrow the rule, or it would be a shorter one in disguise.
            meets &= own.to_numpy() & (own[meets].mean() <= 0.7 if meets.any() else False)
        if abs(meets.mean() - SHARE) <= SHARE / 10:
            return meets


def trial(case: Case, conditions: int, seed: int) -> tuple[bool, bool, bool]:
    """Tell whether any segment is reported, one is mostly the planted one, and that is clear."""
    random = np.random.default_rng([seed, conditions])
    rows = case.later.sample(ROWS, replace=len(case.later) < ROWS, random_state=seed)
    rows = rows[case.features].reset_index(drop=True)
    scores = case.predict(rows)
    log_odds = logit((scores[:, 1] if scores.shape[1] == 2 else scores.max(1)).clip(1e-9, 1 - 1e-9))
    planted = planted_rule(rows, conditions, random) if conditions else np.zeros(ROWS, bool)
    happened = random.random(ROWS) < expit(log_odds + random.choice([-SHIFT, SHIFT]) * planted)
    keys = pd.util.hash_pandas_object(rows, index=False).to_numpy()
    found = find_segments(rows, Outcomes(log_odds, happened, np.ones(ROWS), keys), seed=0).segments
    reported = [rows.eval(segment.rule, engine="python").to_numpy(bool) for segment in found]
    overlaps = [(own & planted).sum() / (own | planted).sum() for own in reported]
    chance = expit(log_odds[planted])
    is_clear = (happened[planted] - chance).sum() ** 2 >= CLEAR**2 * (chance * (1 - chance)).sum()
    return bool(found), max(overlaps, default=0) >= 0.5, bool(is_clear)


def main(folder: Path, names: tuple[str, ...] = (*TUNED_ON, *UNTOUCHED)) -> None:
    rules = "1 condition", "2 conditions", "3 conditions"
    print_header("table", *rules, "all", f"of those {CLEAR} standard errors off", "false finds")
    for name in names:
        case = load_case(folder, name)
        trials = [[trial(case, size, seed) for seed in range(TRIALS)] for size in (1, 2, 3)]
        _, found, is_clear = np.moveaxis(np.array(trials), 2, 0)
        false = sum(trial(case, 0, seed)[0] for seed in range(2 * TRIALS))
        shares = [f"{share:.0%}" for share in (*found.mean(1), found.mean())]
        clear = f"{found[is_clear].sum()} of {is_clear.sum()}"
        print_row(name, *shares, clear, f"{false} of {2 * TRIALS}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

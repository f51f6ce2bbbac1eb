"""The error of `estimated_accuracy` beside NannyML's CBPE, which runs in a Python of its own."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from benchmarks.product import Watcher
from benchmarks.public_data import load, tabular
from benchmarks.tables import print_header, print_row

_BATCHES, _ROWS = 10, 1_000
Batches = dict[str, list[pd.DataFrame]]


def shifted(pool: pd.DataFrame, column: str, random: np.random.Generator) -> list[pd.DataFrame]:
    """Real rows, drawn so as to lean to high or to low values of one column."""
    lean = (pool[column].rank(pct=True).fillna(0.5) - 0.5) * 8
    weights = [expit(sign * lean).to_numpy() for sign in (1, -1) * (_BATCHES // 2)]
    return [pool.iloc[random.choice(len(pool), _ROWS, p=each / each.sum())] for each in weights]


def mixed(
    pool: pd.DataFrame, foreign: pd.DataFrame, random: np.random.Generator
) -> list[pd.DataFrame]:
    counts = np.linspace(0.1, 0.4, _BATCHES) * _ROWS
    return [
        pd.concat(
            [
                pool.sample(_ROWS - int(n), random_state=random),
                foreign.sample(int(n), random_state=random),
            ]
        )
        for n in counts
    ]


def cases(folder: Path, seed: int) -> Iterator[tuple[str, Any, pd.DataFrame, Batches]]:
    random = np.random.default_rng(seed)
    plans = {
        "letters": (
            MLPClassifier((128,), max_iter=150, random_state=seed),
            ["x.box", "y.ege"],
            "width",
        ),
        "credit": (LogisticRegression(max_iter=1000), ["Seniority", "Income"], "Amount"),
        "flights": (
            HistGradientBoostingClassifier(random_state=seed),
            ["hour", "distance"],
            "hour",
        ),
    }
    for name, (classifier, leanings, broken) in plans.items():
        features, labels = load(folder, name)
        rows = features.assign(y=pd.factorize(labels, sort=True)[0]).sample(
            min(len(labels), 60_000), random_state=seed
        )
        is_unseen = rows["y"] >= (20 if name == "letters" else 2)
        known = rows[~is_unseen]
        training, reference, pool = (
            known.iloc[part] for part in np.array_split(np.arange(len(known)), 3)
        )
        model = tabular(classifier).fit(training.drop(columns="y"), training["y"])
        batches = {f"shift in {column}": shifted(pool, column, random) for column in leanings}
        batches[f"foreign: {broken} x 60"] = mixed(
            pool, pool.assign(**{broken: (pool[broken] + 1) * 60}), random
        )
        if is_unseen.any():
            batches["foreign: unseen classes"] = mixed(pool, rows[is_unseen], random)
        yield name, model, reference[:5_000], batches


def cbpe(
    python: str, model: Any, reference: pd.DataFrame, batches: list[pd.DataFrame], folder: Path
) -> list[float]:
    for name, rows in (("reference", reference), ("batches", pd.concat(batches))):
        scores = pd.DataFrame(model.predict_proba(rows.drop(columns="y"))).add_prefix("p")
        scores.assign(y=rows["y"].to_numpy(), predicted=scores.to_numpy().argmax(1)).to_csv(
            folder / f"{name}.csv", index=False
        )
    script = Path(__file__).with_name("cbpe.py")
    return json.loads(
        subprocess.check_output([python, "-I", script, folder, str(_ROWS)]).splitlines()[-1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of letters.csv, credit.csv and flights.csv.gz"
    )
    parser.add_argument("python", help="a Python that has nannyml")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header(
        "batches",
        "calibmon's mean absolute error",
        "CBPE's",
        "difference ± standard error",
        "interval covers",
    )
    for name, model, reference, kinds in cases(arguments.data, arguments.seed):
        with tempfile.TemporaryDirectory() as folder:
            watcher = Watcher(model, reference, Path(folder), target="y")
            every = [batch for batches in kinds.values() for batch in batches]
            theirs = np.reshape(
                cbpe(arguments.python, model, reference, every, Path(folder)), (len(kinds), -1)
            )
            for (kind, batches), peer in zip(kinds.items(), theirs, strict=True):
                true = np.array(
                    [np.mean(model.predict(b.drop(columns="y")) == b["y"]) for b in batches]
                )
                found = pd.DataFrame(
                    [watcher.watch(batch.drop(columns="y"))[0].metrics for batch in batches]
                )
                ours, peers = (found["estimated_accuracy"] - true).abs(), np.abs(peer - true)
                covered = (found["estimated_accuracy_low"] <= true) & (
                    true <= found["estimated_accuracy_high"]
                )
                difference = ours - peers
                print_row(
                    f"{name}, {kind}",
                    f"{ours.mean():.4f}",
                    f"{peers.mean():.4f}",
                    f"{difference.mean():+.4f} ± {difference.sem():.4f}",
                    f"{covered.sum()} of {len(batches)}",
                )


if __name__ == "__main__":
    main()

"""The alarms on real streams: shuffled so that nothing drifts, then shifted, and in real order."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from benchmarks.alarms import one_thread
from benchmarks.real_streams import STREAMS, RealStream, real_stream
from benchmarks.tables import print_header, print_row
from calibmon.alarms.blaming import Arrival, after_batch
from calibmon.alarms.incidents import AlarmState
from calibmon.causes.changes import compare_inputs
from calibmon.causes.summary import summarise_inputs
from calibmon.clock import DAY
from calibmon.inputs.batches import Chunk
from calibmon.inputs.sources import Source
from calibmon.pipeline.baselines import build_baseline
from calibmon.pipeline.scoring import score
from calibmon.scoring.records import read_tables
from calibmon.scoring.scorer import Scorer
from calibmon.serving.flavours.base import Scored
from calibmon.settings import Settings
from calibmon.stats.measure import Summaries
from calibmon.stats.options import Options

REFERENCE_DAYS, WATCHED_DAYS, SETTLING_DAYS = 60, 200, 20
CHANGES_AFTER, LONGEST_DELAY = (30, 180), 30
SHUFFLES = ((1, True), (1, False), (7, True))  # the days in a block, and whether there is a `time`
# The weather table ends a day early, so this day's feed really is broken.
BROKEN_DAY = pd.Timestamp("2013-12-31")


class Asking(Scorer):
    """Lets `init` ask the model how each input moves its scores, as it does a logged model."""

    def __init__(self, stream: RealStream) -> None:
        super().__init__(Settings())
        self.flavour = stream.model

    def score(self, batch: Chunk, hidden: bool) -> Scored:
        return Scored(self.flavour.predict_proba(batch.features)[:, 1:])


class Monitored:
    """Puts frames through the steps of `init` and `watch`, with saved scores and no store."""

    def __init__(self, reference: pd.DataFrame, stream: RealStream, has_time: bool) -> None:
        features = stream.features
        self._settings = Settings(
            scores=("p",), features=tuple(features), target="y", time="date" if has_time else None
        )
        self._scorer, self._folder = Scorer(self._settings), tempfile.TemporaryDirectory()
        rows = self._score(reference, "reference", builds_profile=True)
        self._against, _ = build_baseline(rows, Asking(stream), None, self._settings)
        self.rules = self._against.baseline.rules

    def evidence(self, days: pd.DataFrame, inputs: list[Arrival] | None = None) -> list[Arrival]:
        """Return each day's, in the order of the dates. Their `inputs` may be known already."""
        records = self._score(days, "days", against=self._against).stored.records
        rows = records.predictions_in(pa.concat_tables(read_tables(records.path)))
        span = DAY if self._settings.time else None
        return [
            replace(
                day, evidence=self.rules.evidence(Summaries.of(rows.take(own), Options()), span)
            )
            for day, (_, own) in zip(
                inputs or self.inputs(days),
                sorted(days.groupby("date").indices.items()),
                strict=True,
            )
        ]

    def inputs(self, days: pd.DataFrame) -> list[Arrival]:
        """Return the same for the `input` alarm alone."""
        profile = self._against.inputs
        numbers = pd.factorize(days["date"], sort=True)[0]
        summaries = summarise_inputs(profile.aspects, profile.coding, days, numbers)
        return [Arrival("", {}, compare_inputs(profile, own).evidence) for own in summaries]

    def _score(self, frame: pd.DataFrame, name: str, **how):
        path = Path(self._folder.name, name)
        return score(Source.of(frame), self._scorer, self._settings, path, **how)


def states(rules, days: Iterable[Arrival], state: AlarmState | None = None) -> Iterator[AlarmState]:
    state = state or AlarmState()
    for number, evidence in enumerate(days, 1):
        yield (state := after_batch(rules, state, replace(evidence, name=str(number)))[0].state)


@dataclass(frozen=True)
class Days:
    """Holds a stream's later rows, with each day's own shift from the pooled calibration line."""

    stream: RealStream
    rows: pd.DataFrame  # `true` is the log-odds by that line and shift
    spread: float  # of the days' shifts
    harmful_sign: int  # of a shift that takes the model further from calibrated


@cache
def days_of(folder: Path, name: str) -> Days:
    stream = real_stream(folder, name)
    rows = stream.later[stream.later["date"] != BROKEN_DAY].reset_index(drop=True)
    log_odds = logit(rows["p"].to_numpy())[:, None]
    line = LogisticRegression(C=1e9).fit(log_odds, rows["y"]).decision_function(log_odds)
    day, shifts = pd.factorize(rows["date"])[0], np.zeros(rows["date"].nunique())
    for _ in range(30):  # Half a made-up row of each outcome keeps every shift finite.
        chance, own = expit(line + shifts[day]), expit(shifts)
        gradient = np.bincount(day, rows["y"] - chance) + 0.5 - own
        shifts += (gradient / (np.bincount(day, chance * (1 - chance)) + own * (1 - own))).clip(
            -1, 1
        )
    sign = 1 if rows["y"].mean() > rows["p"].mean() else -1
    return Days(stream, rows.assign(true=line + shifts[day]), float(shifts.std()), sign)


def shuffled(days: Days, block: int, random: np.random.Generator) -> pd.DataFrame:
    """Shuffle blocks of so many days, and number and date the days anew."""
    dates = np.sort(days.rows["date"].unique())
    blocks = np.split(dates, range(block, len(dates), block))
    order = np.concatenate([blocks[at] for at in random.permutation(len(blocks))])
    number = pd.Index(order).get_indexer(days.rows["date"]) - REFERENCE_DAYS
    dated = pd.Timestamp("2020-01-06") + pd.to_timedelta(number + REFERENCE_DAYS, unit="D")
    return days.rows.assign(day=number, date=dated)


def shifted(rows: pd.DataFrame, shift: float, random: np.random.Generator) -> pd.DataFrame:
    """Turn just so many outcomes that each row's log-odds move by `shift`."""
    sign, outcome = np.sign(shift), int(shift > 0)
    stays = expit(-sign * (rows["true"] + shift)) / expit(-sign * rows["true"])
    return rows.assign(y=rows["y"].where(random.random(len(rows)) < stays, outcome))


def with_foreign_rows(
    day: pd.DataFrame, days: Days, share: float, random: np.random.Generator
) -> pd.DataFrame:
    """Move every number of some rows by four standard deviations, and score them again."""
    numbers = days.rows[days.stream.features].select_dtypes("number")
    day = day.astype(dict.fromkeys(numbers, float))
    chosen = random.permutation(day.index)[: round(share * len(day))]
    day.loc[chosen, numbers.columns] += (4 * numbers.std()).round(3)
    return day.assign(p=days.stream.model.predict_proba(day[days.stream.features])[:, 1])


@dataclass(frozen=True)
class Trial:
    rules: object
    quiet: list[Arrival]
    shifted: dict[int, list[Arrival]]  # the days that follow so many quiet ones
    foreign: Arrival  # the day that follows the first of those counts


def trial(folder: Path, name: str, block: int, has_time: bool, seed: int) -> Trial:
    days, random = days_of(folder, name), np.random.default_rng(seed)
    rows = shuffled(days, block, random)
    monitored = Monitored(rows[rows["day"] < 0], days.stream, has_time)
    change = 2 * days.spread * days.harmful_sign

    def between(first: int, count: int) -> pd.DataFrame:
        return rows[rows["day"].between(first, first + count - 1)]

    foreign = with_foreign_rows(between(CHANGES_AFTER[0], 1), days, 0.3, random)
    quiet = monitored.evidence(between(0, WATCHED_DAYS))
    # The last shifted days lie beyond the quiet ones.
    inputs = quiet + monitored.inputs(
        between(WATCHED_DAYS, max(CHANGES_AFTER) + LONGEST_DELAY - WATCHED_DAYS)
    )
    changed = {
        first: monitored.evidence(
            shifted(between(first, LONGEST_DELAY), change, random),
            inputs[first : first + LONGEST_DELAY],
        )
        for first in CHANGES_AFTER
    }
    return Trial(monitored.rules, quiet, changed, monitored.evidence(foreign)[0])


def judged(found: Trial, has_time: bool) -> dict[str, float]:
    quiet = list(states(found.rules, found.quiet))
    counted = quiet[0 if has_time else SETTLING_DAYS :]
    result = {"alarms": float(any(state.alarms for state in counted))}
    for first, days in found.shifted.items():
        later = enumerate(states(found.rules, days, quiet[first - 1]), 1)
        raised = (n for n, state in later if any(a.kind == "calibration" for a in state.alarms))
        result[f"after {first}"] = next(raised, LONGEST_DELAY + 1)
    (state,) = states(found.rules, [found.foreign], quiet[CHANGES_AFTER[0] - 1])
    return result | {"foreign": float(any(alarm.kind == "ood" for alarm in state.alarms))}


def _shuffled_result(folder: Path, name: str, block: int, has_time: bool, seed: int) -> dict:
    return judged(trial(folder, name, block, has_time, seed), has_time)


def _broken_columns(folder: Path, name: str, block: int, has_time: bool, seed: int) -> set[str]:
    days = days_of(folder, name)
    rows = shuffled(days, block, np.random.default_rng(seed))
    monitored = Monitored(rows[rows["day"] < 0], days.stream, has_time)
    quiet = states(
        monitored.rules, monitored.inputs(rows[rows["day"].between(0, WATCHED_DAYS - 1)])
    )
    counted = list(quiet)[0 if has_time else SETTLING_DAYS :]
    return {column for state in counted for alarm in state.alarms for column in alarm.columns}


def _print_inputs(folder: Path, seeds: range) -> None:
    print_header("stream", "shuffled", "`time`", "streams with an `input` alarm", "its columns")
    for block, has_time in SHUFFLES:
        for name in STREAMS:
            found = [_broken_columns(folder, name, block, has_time, seed) for seed in seeds]
            columns = ", ".join(sorted(set().union(*found)))
            count = f"{sum(map(bool, found))} of {len(found)}"
            print_row(name, *_shuffle_names(block, has_time), count, columns)


def _shuffle_names(block: int, has_time: bool) -> tuple[str, str]:
    return "days" if block == 1 else "weeks", "yes" if has_time else "no"


def incidents_in(history: list[set[str]]) -> int:
    """Count each kind's openings."""
    return sum(len(now - before) for before, now in zip([set(), *history], history, strict=False))


def real_order(folder: Path, name: str) -> list[set[str]]:
    stream = days_of(folder, name).stream
    monitored = Monitored(stream.reference, stream, has_time=True)
    found = states(monitored.rules, monitored.evidence(stream.later))
    return [{alarm.kind for alarm in state.alarms} for state in found]


def nannyml(python: str, streams: list[tuple[pd.DataFrame, pd.DataFrame]]) -> list[list[bool]]:
    """Return, for each reference and its stream, which days NannyML alerts on."""
    with tempfile.TemporaryDirectory() as folder:
        for number, frames in enumerate(streams):
            for part, frame in zip(("reference", "days"), frames, strict=True):
                frame[["date", "p", "y"]].to_csv(Path(folder, f"{number}-{part}.csv"), index=False)
        script = Path(__file__).with_name("nannyml_alerts.py")
        told = subprocess.check_output([python, "-I", script, folder, str(len(streams))])
    return json.loads(told.splitlines()[-1])


def _print_nannyml(folder: Path, python: str, seeds: range) -> None:
    print_header("NannyML", "shuffled streams that alert", "incidents in each", "in real order")
    for name in STREAMS:
        days = days_of(folder, name)
        frames = (shuffled(days, 1, np.random.default_rng(seed)) for seed in seeds)
        streams = [(f[f["day"] < 0], f[f["day"].between(0, WATCHED_DAYS - 1)]) for f in frames]
        *alerts, real = nannyml(python, [*streams, (days.stream.reference, days.stream.later)])
        counts = [
            incidents_in([{"alert"} if on else set() for on in own]) for own in (*alerts, real)
        ]
        alerting = f"{sum(map(any, alerts))} of {len(alerts)}"
        print_row(name, alerting, f"{np.mean(counts[:-1]):.1f}", f"{counts[-1]} incidents")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the three streams' files")
    parser.add_argument("--shuffles", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--nannyml", metavar="PYTHON", help="run only NannyML, in this Python")
    parser.add_argument("--inputs", action="store_true", help="run only the `input` alarm")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.shuffles)
    if given.nannyml:
        _print_nannyml(given.data, given.nannyml, seeds)
        return
    if given.inputs:
        _print_inputs(given.data, seeds)
        return
    with ProcessPoolExecutor(given.processes, get_context("spawn"), one_thread) as pool:
        print_header("real order", "days", "incidents", "a year", "in alarm", "of calibration")
        for name, kinds in zip(
            STREAMS, pool.map(partial(real_order, given.data), STREAMS), strict=True
        ):
            count, shares = incidents_in(kinds), [(bool(k), "calibration" in k) for k in kinds]
            in_alarm = [f"{share:.0%}" for share in np.mean(shares, axis=0)]
            print_row(
                name, str(len(kinds)), str(count), f"{count * 365 / len(kinds):.1f}", *in_alarm
            )
        delays = [f"median delay after {first} days" for first in CHANGES_AFTER]
        print_header("stream", "shuffled", "`time`", "streams that alarm", *delays, "foreign rows")
        for block, has_time in SHUFFLES:
            for name in STREAMS:
                work = partial(_shuffled_result, given.data, name, block, has_time)
                found = pd.DataFrame(pool.map(work, seeds))
                print_row(
                    name,
                    *_shuffle_names(block, has_time),
                    f"{found['alarms'].sum():.0f} of {len(found)}",
                    *(f"{found[f'after {first}'].median():g}" for first in CHANGES_AFTER),
                    f"{found['foreign'].sum():.0f} at once",
                )


if __name__ == "__main__":
    main()

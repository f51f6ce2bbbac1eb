"""Are broken inputs found and named, is the advice right, and are clean batches left alone?

Run as `python -m benchmarks.causes FOLDER [faults] [advice] [seasons] [time]`, where the folder has
the public tables. Every batch takes the path of `calibmon watch`, short of the tracking store.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
from scipy.special import softmax

import calibmon
from benchmarks import workload
from benchmarks.input_faults import TUNED_ON, UNTOUCHED, Case, harmful_faults, load_case
from benchmarks.product import Watcher
from benchmarks.tables import print_header, print_row
from calibmon.alarms import advice
from calibmon.alarms.alarm import Alarm
from calibmon.alarms.blaming import Arrival, after_batch
from calibmon.alarms.incidents import AlarmState
from calibmon.causes.changes import compare_inputs
from calibmon.causes.profile import InputProfile
from calibmon.scoring.kept_rows import KeptRows

_ADVICE_TRIALS = 10


class Stream:
    """Watches a case's batches without their labels, and keeps the state before each."""

    def __init__(self, case: Case, folder: Path, has_time: bool = True) -> None:
        self.case = case
        self._watcher = Watcher(
            case.model,
            case.reference,
            Path(tempfile.mkdtemp(dir=folder)),
            target="y",
            features=tuple(case.features),
            time="date" if has_time and "date" in case.reference else None,
            resamples=0,
        )
        self.first_input: str | None = None

    def run(
        self, batches: list[pd.DataFrame], state: AlarmState | None = None
    ) -> Iterator[AlarmState]:
        state = state or AlarmState()
        for batch in batches:
            name = f"batch {state.inputs.batches + 1}"
            state, inputs = self._watcher.after(state, batch, name)
            self.first_input = str(inputs[0].column) if inputs else None
            yield state

    def input_alarms(self, batches: list[pd.DataFrame]) -> Iterator[Alarm | None]:
        """Spare the model's work, which the `input` alarm does not need."""
        state, against = AlarmState(), self._watcher.against
        for number, batch in enumerate(batches):
            found = compare_inputs(against.inputs, against.inputs.summarise(batch))
            arrival = Arrival(str(number), {}, found.evidence)
            state = after_batch(against.baseline.rules, state, arrival)[0].state
            yield broken_in(state)


def unlabelled(batches: list[pd.DataFrame]) -> list[pd.DataFrame]:
    return [batch.drop(columns="y") for batch in batches]


def broken_in(state: AlarmState) -> Alarm | None:
    return next((alarm for alarm in state.alarms if alarm.kind == "input"), None)


def count_faults(stream: Stream) -> Counter[str]:
    states = [AlarmState(), *stream.run(unlabelled(stream.case.batches))]
    counts = Counter(
        clean=len(states) - 1,
        accused=sum(broken_in(state) is not None for state in states),
        any_alarm=sum(bool(state.alarms) for state in states),
    )
    for fault, at, batches in harmful_faults(stream.case):
        alarms = map(broken_in, stream.run(unlabelled(batches), states[at]))
        named = (alarm for alarm in alarms if alarm and set(alarm.columns) & set(fault.columns))
        counts.update(faults=1, found=int(next(named, None) is not None))
        counts.update(first=int(stream.first_input in fault.columns))
    return counts


def print_faults(cases: list[Case], folder: Path) -> None:
    print_header(
        *("table", "harmful faults", "`input` alarm names it", "first in `inputs`"),
        *("clean batches", "with an `input` alarm", "with any alarm"),
    )

    def show(name: str, own: Counter[str]) -> None:
        shares = [f"{own[key]} ({own[key] / own['faults']:.1%})" for key in ("found", "first")]
        print_row(name, own["faults"], *shares, own["clean"], own["accused"], own["any_alarm"])

    total = Counter[str]()
    for case in cases:
        show(case.name, own := count_faults(Stream(case, folder)))
        total += own
    show("all", total)
    for case in (case for case in cases if "date" in case.reference):
        show(f"{case.name}, no `time`", count_faults(Stream(case, folder, has_time=False)))


Change = Callable[[pd.DataFrame], pd.DataFrame]


def redrawn(
    case: Case, random: np.random.Generator, rows: pd.DataFrame, slope: float = 1, shift: float = 0
) -> pd.DataFrame:
    """Draw the outcomes from the scores, scaled and shifted."""
    classes = case.model.classes_
    logits = slope * np.log(case.predict(rows).clip(1e-12))
    chosen = logits.argmax(1) if len(classes) > 2 else np.ones(len(rows), int)
    logits[np.arange(len(rows)), chosen] += shift
    drawn = (softmax(logits, 1).cumsum(1) < random.random((len(rows), 1))).sum(1)
    return rows.assign(y=classes[drawn.clip(max=len(classes) - 1)])


def troubles(case: Case, random: np.random.Generator) -> Iterator[tuple[str, Change]]:
    """Yield each kind of trouble, `_ADVICE_TRIALS` times, under the name of its right advice."""
    faults = [fault for fault, _, _ in harmful_faults(case)]

    def scrambled(rows: pd.DataFrame, share: float) -> pd.DataFrame:
        others = random.permutation(rows["y"].to_numpy())
        return rows.assign(y=np.where(random.random(len(rows)) < share, others, rows["y"]))

    def foreign(rows: pd.DataFrame, share: float) -> pd.DataFrame:
        """Give some rows values from unrelated rows, with numbers stretched about their mean."""
        is_foreign, rows = random.random(len(rows)) < share, rows.copy()
        for name in case.features:
            values = pd.Series(random.permutation(rows[name].to_numpy()), rows.index)
            if pd.api.types.is_numeric_dtype(values):
                values = 2 * values - values.mean() + values.std()
            rows[name] = values.where(is_foreign, rows[name])
        return rows

    for _ in range(_ADVICE_TRIALS):
        yield "mend", faults[random.integers(len(faults))].apply
        slope, shift = [(1, 1), (1, -1), (1, 1.5), (1, -1.5), (0.5, 0), (0.6, -0.7)][
            random.integers(6)
        ]
        yield "recalibrate", partial(redrawn, case, random, slope=slope, shift=shift)
        yield "retrain", partial(scrambled, share=random.uniform(0.6, 1))
        yield "strange rows", partial(foreign, share=random.uniform(0.2, 1))


def advice_in(state: AlarmState) -> str:
    """Name the first alarm's advice, which is the one that a reader meets."""
    if not state.alarms:
        return "no alarm"
    action = advice.advised(state.alarms)[0].remedy.action
    return {"trace": "strange rows", "weigh_retraining": "retrain"}.get(action, action)


def print_advice(cases: list[Case], folder: Path) -> None:
    """Real drift is a trouble of its own, so dated rows are shuffled and get new outcomes."""
    kinds = ("mend", "recalibrate", "retrain", "strange rows")
    print_header(
        "table", "broken input", "shifted outcome", "lost ranking", "foreign rows", "wrong"
    )
    for case in cases:
        random, rows = np.random.default_rng(2), case.later.sample(frac=1, random_state=2)
        if "date" in rows:
            rows = redrawn(case, random, rows.drop(columns="date"))
            batches = [rows[at : at + 2_000] for at in range(10_000, 30_000, 2_000)]
            case = replace(case, reference=rows[:10_000], later=rows[10_000:], batches=batches)
        stream, right, wrong = Stream(case, folder), Counter[str](), Counter[str]()
        for expected, change in troubles(case, random):
            batches = [change(case.later.sample(2_000, random_state=random)) for _ in range(2)]
            given = advice_in([*stream.run(batches)][-1])
            is_right = given == expected or (given, expected) == ("mend", "strange rows")
            right[expected] += is_right
            wrong.update([] if is_right else [f"{given} for {expected}"])
        shown = "; ".join(f"{count} {what}" for what, count in wrong.items())
        print_row(case.name, *(f"{right[kind]} of {_ADVICE_TRIALS}" for kind in kinds), shown)


def print_seasons(data: Path, folder: Path) -> None:
    print_header("stream", "batches", "`input` incidents with `time`", "without", "columns")
    for name in ("hotel", "flights", "electricity"):
        case = load_case(data, name)
        streams = [Stream(case, folder, has_time) for has_time in (True, False)]
        for unit in ("day", "week"):
            periods = case.later["date"].dt.to_period(unit[0].upper())
            real = unlabelled([rows for _, rows in case.later.groupby(periods)])
            shuffled = [real[at] for at in np.random.default_rng(1).permutation(len(real))[:200]]
            for order, batches in (("in order", real), ("shuffled", shuffled)):
                found = [
                    {(a.since, a.columns[0]) for a in own.input_alarms(batches) if a}
                    for own in streams
                ]
                columns = ", ".join(sorted({column for own in found for _, column in own}))
                counts = [len({since for since, _ in own}) for own in found]
                print_row(f"{name}, {unit}s {order}", len(batches), *counts, columns)


def print_time(folder: Path) -> None:
    """Time `watch` with and without the work on inputs, by turns and in CPU seconds."""
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.set_experiment(
        experiment_id=mlflow.create_experiment("time", (folder / "runs").as_uri())
    )
    model, reference = workload.logged_model("timed"), workload.rows(10_000, seed=1)
    monitor = calibmon.Monitor.create(model=model, reference=reference, target="y")
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for turn in range(16):
        rows, is_whole = workload.rows(100_000, seed=2 + turn), turn % 2 == 0
        with ExitStack() as stack:
            for owner, name in [] if is_whole else [(InputProfile, "summarise"), (KeptRows, "of")]:
                stack.enter_context(mock.patch.object(owner, name, return_value=None))
            start = time.process_time()
            monitor.watch(rows)
            seconds[is_whole].append(time.process_time() - start)
    whole, bare = (float(np.median(seconds[key][1:])) for key in (True, False))
    print_header("watch of 100,000 x 30", "without the inputs' work", "added")
    print_row(f"{whole:.2f} s", f"{bare:.2f} s", f"{whole / bare - 1:.1%}")


def main(data: Path, parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name, chdir(name):
        folder = Path(name)
        if {"faults", "advice"}.intersection(parts):
            cases = [load_case(data, each) for each in (*TUNED_ON, *UNTOUCHED)]
        if "faults" in parts:
            print_faults(cases, folder)
        if "advice" in parts:
            print_advice(cases, folder)
        if "seasons" in parts:
            print_seasons(data, folder)
        if "time" in parts:
            print_time(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or ["faults", "advice", "seasons", "time"])

"""Four public tables with a model each, and the ways in which their feeds can break."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

from benchmarks import public_data
from benchmarks.real_streams import STREAMS, real_stream

BATCH_ROWS = 2_000
HARMFUL = 0.02
TUNED_ON, UNTOUCHED = ("hotel", "letters"), ("flights", "credit")
_FACTORS = (100, 0.01, 1000, 12, 1 / 12, 60, 3.28, 1.609)


@dataclass(frozen=True)
class Case:
    """Its frames have the inputs and `y`, and `date` where the table has one."""

    name: str
    model: Any
    features: list[str]
    reference: pd.DataFrame
    later: pd.DataFrame
    batches: list[pd.DataFrame]  # in real order, or random draws from `later`

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        return self.model.predict_proba(frame[self.features])

    def loss(self, frame: pd.DataFrame) -> float:
        return log_loss(frame["y"], self.predict(frame), labels=self.model.classes_)


def load_case(folder: Path, name: str) -> Case:
    if name in STREAMS:
        stream = real_stream(folder, name)
        kept = [*stream.features, "y", "date"]
        later = stream.later.sort_values("date", kind="stable")[kept]
        starts = range(0, len(later) - BATCH_ROWS + 1, BATCH_ROWS)
        batches = [later.iloc[at : at + BATCH_ROWS] for at in starts]
        return Case(name, stream.model, stream.features, stream.reference[kept], later, batches)
    inputs, labels = public_data.load(folder, name)
    rows = inputs.assign(y=labels).sample(frac=1, random_state=0)
    if name == "letters":
        classifier, size = MLPClassifier((64,), max_iter=60, random_state=0), 5_000
    else:
        classifier, size = LogisticRegression(max_iter=1000), 1_000
    model = public_data.tabular(classifier).fit(rows[:size][inputs.columns], rows[:size]["y"])
    later = rows[2 * size :]
    batches = [later.sample(BATCH_ROWS, random_state=seed) for seed in range(20)]
    return Case(name, model, list(inputs), rows[size : 2 * size], later, batches)


@dataclass(frozen=True)
class Fault:
    kind: str
    columns: tuple[str, ...]
    apply: Callable[[pd.DataFrame], pd.DataFrame]


def faults_of(case: Case, random: np.random.Generator) -> Iterator[Fault]:
    """Yield every kind of fault for every column that can have it."""
    for name in case.features:
        cells = case.reference[name]
        values, is_number = np.sort(cells.dropna().unique()), is_numeric_dtype(cells)
        changes: list[tuple[str, Callable[[pd.Series], Any]]] = [
            ("empty", lambda own: own.where(own.isna())),
            ("stuck", partial(_constant, random.choice(cells.dropna()))),
        ]
        if is_number:
            changes.append(("stuck", partial(_constant, 0)))
        if is_number and len(values) > 2:
            changes.append(("unit", partial(pd.Series.mul, other=random.choice(_FACTORS))))
        if not is_number:
            changes.append(("recoded", lambda own: "code " + own))
        if len(values) > 1 and (not is_number or len(values) <= 20):
            order = random.permutation(values)
            codes = dict(zip(order, np.roll(order, 1), strict=True))
            changes.append(("recoded", partial(_recoded, codes)))
        for kind, change in changes:
            yield Fault(kind, (name,), partial(_changed, name, change))
        alike = [
            other
            for other in case.features
            if other != name and is_numeric_dtype(case.reference[other]) == is_number
        ]
        pair = name, str(random.choice(alike))
        yield Fault("swapped", pair, partial(_swapped, *pair))


def harmful_faults(case: Case) -> Iterator[tuple[Fault, int, list[pd.DataFrame]]]:
    """Put each fault into two batches at a random place, and yield it if it raises their loss."""
    random = np.random.default_rng(1)
    for fault in faults_of(case, random):
        at = int(random.integers(len(case.batches) - 1))
        clean = case.batches[at : at + 2]
        batches = list(map(fault.apply, clean))
        if case.loss(pd.concat(batches)) >= (1 + HARMFUL) * case.loss(pd.concat(clean)):
            yield fault, at, batches


def _constant(value: Any, cells: pd.Series) -> Any:
    return value


def _recoded(codes: dict[Any, Any], cells: pd.Series) -> pd.Series:
    return cells.map(codes).fillna(cells)


def _changed(name: str, change: Callable[[pd.Series], Any], frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(**{name: change(frame[name])})


def _swapped(first: str, second: str, frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(**{first: frame[second], second: frame[first]})

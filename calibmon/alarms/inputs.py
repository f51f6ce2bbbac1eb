"""Is a column broken? A sign of that counts if it is abrupt, and far beyond ordinary variation."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from calibmon.stats.arrays import Array

# Where a column shows several signs, the first explains the others.
Sign = Literal["empty", "swapped", "stuck", "unit", "unseen", "rearranged", "unrelated"]
SIGNS: tuple[Sign, ...] = get_args(Sign)

_LEAST_VARIANCE = 0.04**2  # no real batch is as steady as independent rows are
_MEMORY = 20  # batches
_PACE = 0.5  # at which the usual level follows a season
_ORDINARY_ERRORS = 2.0
_KNOWING_BATCHES = 5
_MOST_RUN = 4
_LONE_BATCH = 4  # times the evidence, since real days are odd more often than a normal law has it
_LARGEST_LESSON = 1.0  # so that one true fault does not hide the next
_CLUMPED = [SIGNS.index(sign) for sign in ("swapped", "unit", "unseen", "unrelated")]
_PRIOR_VARIANCE = {"unrelated": 0.2**2, "rearranged": 0.15**2}


@dataclass(frozen=True)
class Variation:
    """Holds the variance of each level between the reference's periods, beyond sampling."""

    rows: int
    sizes: tuple[float, ...]  # of windows, in rows; none without a `time`
    variances: tuple[tuple[float, ...], ...]  # for each size

    def at(self, rows: int) -> Array | float:
        if not self.sizes:
            return 0.0
        place = np.interp(math.log(rows), np.log(self.sizes), np.arange(len(self.sizes)))
        low, high = (np.array(self.variances[near(place)]) for near in (math.floor, math.ceil))
        return low + (high - low) * (place % 1)


@dataclass(frozen=True)
class Suspect:
    aspect: int
    sign: Sign
    marker: int  # it stays the same while one fault lasts
    column: str
    finding: str

    @property
    def place(self) -> int:
        return self.aspect * len(SIGNS) + SIGNS.index(self.sign)


@dataclass(frozen=True)
class InputEvidence:
    rows: int
    levels: tuple[float, ...]  # aspects x signs
    suspects: tuple[Suspect, ...]  # the largest effect on the scores first
    moved: tuple[str, ...]  # the columns whose change moves the scores materially, likewise


@dataclass(frozen=True)
class Run:
    """Holds the batches in a row that have shown one sign."""

    suspect: Suspect
    batches: tuple[str, ...]
    evidence: float  # a log likelihood ratio
    variance: float  # of the level in ordinary batches, as known when the run began
    is_broken: bool


@dataclass(frozen=True)
class InputHistory:
    batches: int = 0
    usual: tuple[float, ...] = ()  # each level in the latest ordinary batches
    variances: tuple[float, ...] = ()  # about that, beyond sampling
    runs: tuple[Run, ...] = ()

    @property
    def broken(self) -> list[Run]:
        """Return one run for each broken column."""
        by_column: dict[str, Run] = {}
        for run in sorted(self.runs, key=lambda run: run.suspect.sign == "unrelated"):
            if run.is_broken:
                by_column.setdefault(run.suspect.column, run)
        return list(by_column.values())

    def after(
        self, evidence: InputEvidence, name: str, variation: Variation, level: float
    ) -> "InputHistory":
        """Add a batch. `level` is the chance of a false alarm that it may have."""
        levels = np.array(evidence.levels)
        usual, learned = (np.array(own or 0.0 * levels) for own in (self.usual, self.variances))
        noise = 1 / evidence.rows + 1 / variation.rows
        variances = noise + self._between_batches(learned, variation, evidence.rows)
        # A level is ordinary anywhere between the reference's and that of the latest batches.
        excess = levels - np.clip(levels, np.minimum(usual, 0), np.maximum(usual, 0))
        earlier = {(run.suspect.place, run.suspect.marker): run for run in self.runs}
        is_informed = bool(variation.sizes) or self.batches >= _KNOWING_BATCHES
        needed, runs = math.log(len(levels) / level), []
        for suspect in evidence.suspects:
            fresh = Run(suspect, (), 0.0, float(variances[suspect.place]), False)
            run = earlier.get((suspect.place, suspect.marker), fresh)
            squared = float(excess[suspect.place] ** 2 / run.variance)
            is_odd = squared > _ORDINARY_ERRORS**2 and len(run.batches) < _MOST_RUN
            if not run.is_broken and not is_odd:
                continue
            total = run.evidence + squared / 2
            if run.batches:
                is_broken = run.is_broken or total > needed
            else:
                # Until periods are known, one constant batch may be one day of a daily input.
                is_broken = total > _LONE_BATCH * needed and (
                    is_informed or suspect.sign != "stuck"
                )
            runs.append(Run(suspect, (*run.batches, name), total, run.variance, is_broken))
        return replace(
            self._learning(levels - usual, usual, learned, noise, runs), runs=tuple(runs)
        )

    def _between_batches(self, learned: Array, variation: Variation, rows: int) -> Array:
        variances = np.maximum(learned, variation.at(rows)).reshape(-1, len(SIGNS))
        # Where rows come in clumps of one value, new values and odd sizes come in clumps too.
        clumping = variances[:, SIGNS.index("stuck"), None] / 4
        variances[:, _CLUMPED] = np.maximum(variances[:, _CLUMPED], clumping)
        if not variation.sizes:
            variances += np.array([_PRIOR_VARIANCE.get(s, 0) for s in SIGNS]) / (self.batches + 1)
        return variances.ravel() + _LEAST_VARIANCE

    def _learning(
        self, steps: Array, usual: Array, learned: Array, noise: float, runs: list[Run]
    ) -> "InputHistory":
        """Learn from the ordinary columns, and a little from the first batch of a run."""
        aspects = np.arange(len(steps)) // len(SIGNS)
        is_ordinary = ~np.isin(aspects, [run.suspect.aspect for run in runs])
        is_lasting = np.isin(aspects, [run.suspect.aspect for run in runs if run.batches[1:]])
        largest = np.where(is_ordinary, np.inf, np.maximum(_LARGEST_LESSON, 9 * learned))
        weight = ~is_lasting / min(self.batches + 1, _MEMORY)
        learned = learned + weight * (np.minimum(steps**2, largest) - noise - learned)
        return InputHistory(
            self.batches + 1,
            tuple((usual + _PACE * steps * is_ordinary).round(4).tolist()),
            tuple(np.maximum(learned, 0).round(6).tolist()),
        )

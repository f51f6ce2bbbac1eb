"""Go through a history as if a correction had been fitted after every period."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from calibmon.errors import Undefined
from calibmon.recalibration.calibrator import Fit, in_rows
from calibmon.recalibration.fitting import (
    METHODS,
    calibrator_for,
    choose,
    fit_each,
    fit_or_refuse,
)
from calibmon.recalibration.gate import losses_of
from calibmon.recalibration.history import History
from calibmon.recalibration.weighting import DECAYS, NO_DECAY, Decay, blend, remembered
from calibmon.serving.correction import Correction
from calibmon.settings import Method, MethodOrAuto
from calibmon.stats.arrays import Array
from calibmon.stats.corrected import corrected
from calibmon.stats.predictions import Predictions

_MUCH_WORSE = 0.01  # as a share of the log loss
_BROKEN_PROMISE, _LUCK = 1.5, 20  # times the loss that a fit expected, and beyond that in all
_CLASS_BLIND = ("temperature", "spline")


@dataclass(frozen=True)
class Step:
    """Holds what was fitted on the periods up to one, knowing nothing of the later ones."""

    by_method: dict[Method, Correction]
    method: Method  # the one that was asked for, or that `auto` took
    base: Correction  # stands in for a method that could not be fitted
    shares: Array  # each period's, of the weight

    def correction(self, method: Method | None = None) -> Correction:
        return self.by_method.get(method or self.method, self.base)


class Replay:
    def __init__(self, history: History, current: Correction, asked: MethodOrAuto) -> None:
        self.history, self.current, self._asked = history, current, asked
        self.edges = history.edges()
        self.last = len(self.edges) - 2
        # A correction serves from the batch after those that have been watched already.
        self.lag = min(history.pending + 1, max(self.last // 3, 1))
        unseen = np.searchsorted(history.batches, history.course.first_unseen)
        self.first_unseen = min(int(np.searchsorted(self.edges, unseen)), self.last + 1)
        self.decays: tuple[Decay, ...] = DECAYS
        change = np.searchsorted(history.batches, history.course.mended_at)
        if 0 < (first := int(np.searchsorted(self.edges, change))) <= self.last:
            self.decays += (replace(NO_DECAY, first=first),)
        # The reference adds to the record, but a correction must prove itself on batches.
        watched = np.searchsorted(history.batches, int(history.course.starts_with_reference))
        self.first_watched = min(int(np.searchsorted(self.edges, watched)), self.last)
        self.steps: dict[int, Step] = {}
        self.decay_losses: dict[int, list[float]] = {}  # by the period that they scored
        self._method_losses: list[dict[Method, float]] = []
        self._promised_losses: list[dict[Method, float]] = []
        self._sizes = np.add.reduceat(history.rows.weight_array(), self.edges[:-1])
        self._mean_weight = self._sizes.sum() / (self.edges[-1] - self.edges[0])
        for period in range(max(self.last - history.steps, 0), self.last + 1):
            self.steps[period] = self._step(period)

    def rows_of(self, period: int) -> Array:
        return np.arange(self.edges[period], self.edges[period + 1])

    @property
    def newest(self) -> Predictions:
        return self.history.rows.take(slice(self.edges[-2], None))

    @property
    def twin(self) -> Correction | None:
        """Return the replay's fit of the method in use, on the periods that that has seen."""
        step = self.steps.get(self.first_unseen - 1)
        return step.correction(self._method_in_use) if step else None

    def kept(self, period: int, least_age: int = 0) -> Correction | None:
        """Return the correction in use, to score a period.

        If it has learnt from that period, return one of its method that was as old then as it is
        now, if the replay goes back so far.
        """
        if period >= self.first_unseen:
            return self.current
        earlier = self.steps.get(period - 1 - max(self.last + 1 - self.first_unseen, least_age))
        return earlier.correction(self._method_in_use) if earlier else None

    @property
    def _method_in_use(self) -> Method | None:
        return next((name for name in METHODS if name == self.current.method), None)

    def _step(self, period: int) -> Step:
        rows = self.history.rows.take(slice(self.edges[0], self.edges[period + 1]))
        base = self.kept(period + 1, least_age=1) or self.current.removed()
        calibrator, sizes = calibrator_for(rows, base), self._sizes[: period + 1]

        def weights(shares: Array) -> Array:
            return (
                np.repeat(shares / sizes, np.diff(self.edges[: period + 2])) * rows.weight_array()
            )

        by_decay = np.array([decay.shares(sizes) for decay in self.decays])
        if (scored := period + self.lag) <= self.last:
            with suppress(Undefined):
                fitted = (calibrator.weighted(weights(shares)) for shares in by_decay)
                lines = [each.fit("platt").correction for each in fitted]
                self.decay_losses[scored] = [self._loss(line, scored) for line in lines]
        record = [losses for scored, losses in self.decay_losses.items() if scored <= period]
        shares = blend(self.decays, np.array(record), self.lag) @ by_decay
        wanted = {*calibrator.methods, self._asked, self._method_in_use}
        methods = [name for name in METHODS if name in wanted]
        fits = fit_each(blended := calibrator.weighted(weights(shares)), methods)
        method = choose(self._not_beaten(fits)) if self._asked == "auto" else self._asked
        if period == self.last and method not in fits:
            fit_or_refuse(blended, method)
        step = Step({name: fit.correction for name, fit in fits.items()}, method, base, shares)
        if period < self.last and self._asked == "auto" and fits:
            losses = {name: self._loss(step.correction(name), period + 1) for name in methods}
            self._method_losses.append(losses)
            scale = self._sizes[period + 1] / self._mean_weight / in_rows(weights(shares)).sum()
            promised = {name: fit.expected_loss * scale for name, fit in fits.items()}
            self._promised_losses.append(losses | promised)
        return step

    def _not_beaten(self, fits: dict[Method, Fit]) -> dict[Method, Fit]:
        """Drop the methods that did much worse on later periods than another, or than expected.

        Where the rows drift, the method that suits its own rows best may carry over worst.
        """
        if not self._method_losses or not fits:
            return fits
        losses, promised = _totals(self._method_losses), _totals(self._promised_losses)
        if not self.history.rows.score_spec.has_one_score:
            # What a drifting stream teaches about single classes is soon wrong, and then costly.
            lasting = {
                name: fit
                for name, fit in fits.items()
                if name in _CLASS_BLIND or losses[name] < _BROKEN_PROMISE * promised[name] + _LUCK
            }
            fits = lasting or fits
        limit = min(losses[name] for name in fits) * (1 + _MUCH_WORSE) + 1
        return {name: fit for name, fit in fits.items() if losses[name] <= limit}

    def _loss(self, correction: Correction, period: int) -> float:
        rows = self.history.rows.take(slice(*self.edges[period : period + 2]))
        return float(
            losses_of(corrected(rows, correction)) @ rows.weight_array() / self._mean_weight
        )


def _totals(record: list[dict[Method, float]]) -> dict[Method, float]:
    totals = remembered(np.array([list(own.values()) for own in record])).sum(0)
    return dict(zip(record[0], totals, strict=True))

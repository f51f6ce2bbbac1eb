"""Simulated batches, put through the summaries and alarms that `calibmon watch` uses."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from calibmon.alarms.incidents import AlarmState, after
from calibmon.alarms.rules import AlarmRules
from calibmon.settings import Settings
from calibmon.stats.classes import UNLABELLED
from calibmon.stats.measure import Summaries
from calibmon.stats.options import Options
from calibmon.stats.predictions import Predictions, ScoreSpec

SCALE = ScoreSpec("logits", (0, 1), 1, 0)


@dataclass(frozen=True)
class World:
    """Predicted log-odds are normal; the true ones are intercept + slope x those."""

    mean: float = -1.0
    spread: float = 1.5
    slope: float = 1.0
    intercept: float = 0.0
    ood: float = 0.0  # the share of rows that are stranger than any of the reference
    groups: int = 0
    first_group_shift: float = 0.0
    day_spread: float = 0.0  # of a shift in true log-odds that the 1,000 rows of a day share
    cluster_rows: int = 0  # rows of a cluster share their score and outcome
    coverage: tuple[float, float] = (1, 1)  # the share of negatives and of positives with a label

    def draw(self, rows: int, random: np.random.Generator) -> Predictions:
        """Novelty holds each row's strangeness, which is uniform for ordinary rows."""
        copies = max(self.cluster_rows, 1)
        units = rows // copies
        predicted, group = (
            random.normal(self.mean, self.spread, units),
            random.integers(max(self.groups, 1), size=units),
        )
        true = self.intercept + self.slope * predicted + self.first_group_shift * (group == 0)
        days = np.arange(units) // 1_000
        if self.day_spread:
            true += random.normal(0, self.day_spread, days[-1] + 1)[days]
        labels = (random.random(units) < expit(true)).astype(np.int64)
        unit_rows = Predictions(
            torch.from_numpy(predicted)[:, None],
            SCALE,
            labels,
            clusters=np.arange(units, dtype=np.uint64) if self.cluster_rows else None,
            slices={"group": pd.Categorical(group)} if self.groups else {},
            novelty=random.random(units) + (random.random(units) < self.ood),
        )
        if min(self.coverage) < 1:
            labels[random.random(units) >= np.take(self.coverage, labels)] = UNLABELLED
        return unit_rows.take(np.arange(units).repeat(copies)) if self.cluster_rows else unit_rows


class Stream:
    def __init__(self, world: World, seed: int, reference_rows: int = 5_000) -> None:
        self._random = np.random.default_rng(seed)
        reference = world.draw(reference_rows, self._random)
        # As in a real profile, half of the reference sets the flag's threshold, with its error.
        strangeness, half = reference.novelty, reference_rows // 2
        self._held_out = np.sort(strangeness[half:])
        as_strange = len(self._held_out) - np.searchsorted(self._held_out, strangeness)
        p_values = np.where(
            np.arange(reference_rows) < half, np.nan, as_strange / len(self._held_out)
        )
        summaries = Summaries.of(replace(reference, novelty=p_values), Options())
        self._rules = AlarmRules.of(summaries, SCALE, Settings.false_alarm_rate)
        self._state, self._position = AlarmState(), 0

    def add(self, world: World, rows: int) -> AlarmState:
        self._state = self.preview(world, rows)
        self._position += 1
        return self._state

    def preview(self, world: World, rows: int) -> AlarmState:
        """Return the state that one more batch would leave, without adding it."""
        batch = world.draw(rows, self._random)
        as_strange = len(self._held_out) - np.searchsorted(self._held_out, batch.novelty)
        batch = replace(batch, novelty=(as_strange + 1) / (len(self._held_out) + 1))
        evidence = self._rules.evidence(Summaries.of(batch, Options()))
        return after(self._rules, self._state, evidence, f"batch {self._position + 1}").state

    def run(self, world: World, rows: int, batches: int) -> AlarmState:
        for _ in range(batches):
            self.add(world, rows)
        return self._state

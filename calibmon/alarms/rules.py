"""Evidence, batch by batch -> alarms that open and clear."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from calibmon.alarms.calibration import CalibrationDetector
from calibmon.alarms.confidence import ConfidenceDetector
from calibmon.alarms.detector import Detector, Kind, WindowTests
from calibmon.alarms.history import History
from calibmon.alarms.ood import OodDetector
from calibmon.stats.arrays import Array
from calibmon.stats.grouping import Group
from calibmon.stats.measure import Summaries
from calibmon.stats.predictions import ScoreSpec
from calibmon.stats.summary import Summary

Evidence = dict[Kind, list[list[float]]]  # for each kind, groups x the detector's width

_BATCHES_PER_BUDGET = 365
_MOST_GROUPS = 40
# Each kind's share of the budget: for all rows, and for all slices' groups together.
_SHARES: dict[Kind, tuple[float, float]] = {
    "calibration": (0.4, 0.1),
    "confidence": (0.2, 0.0),
    "ood": (0.2, 0.1),
}
KINDS = tuple(_SHARES)
_SLICE_MARGIN = 2
# An alarm clears well below where it opens, so that a borderline change is one incident.
_RECOVERY_MARGIN = 0.75
_RECOVERY_ERRORS = 3


@dataclass(frozen=True)
class Alarm:
    kind: Kind
    finding: str
    next: str
    raised_at: int  # the batch's number in the kind's history
    group: int  # which of the kind's groups raised it
    effect: float

    @property
    def message(self) -> str:
        return f"{self.finding} Next: {self.next}"


@dataclass(frozen=True)
class AlarmState:
    """Holds all that the alarms remember."""

    histories: dict[Kind, History] = field(default_factory=dict)
    alarms: tuple[Alarm, ...] = ()


@dataclass(frozen=True)
class AlarmRules:
    """Holds the reference's side of every test. Each kind's first group is the whole."""

    calibration: tuple[tuple[Group, CalibrationDetector], ...]
    confidence: tuple[tuple[Group, ConfidenceDetector], ...]
    ood: tuple[tuple[Group, OodDetector], ...]
    subject: str
    false_alarm_rate: float

    @classmethod
    def of(
        cls, summaries: Mapping[Group, Summary], score_spec: ScoreSpec, false_alarm_rate: float
    ) -> "AlarmRules":
        # The whole is the largest, and its empty name comes first among equals.
        largest = sorted(summaries, key=lambda group: (-summaries[group].rows, group))[
            : 1 + _MOST_GROUPS
        ]
        return cls(
            tuple((g, found) for g in largest if (found := CalibrationDetector.of(summaries[g]))),
            tuple(
                (g, whole) for g in largest[:1] if (whole := ConfidenceDetector.of(summaries[g]))
            ),
            tuple((g, foreign) for g in largest if (foreign := OodDetector.of(summaries[g]))),
            f"the predicted risk of {score_spec.event!r}" if score_spec.binary else "confidence",
            false_alarm_rate,
        )

    def evidence(self, summaries: Summaries) -> Evidence:
        gathered: Evidence = {}
        for kind in KINDS:
            found = [
                detector.evidence(summaries, group) if group in summaries.by_group else None
                for group, detector in self._detectors(kind)
            ]
            if found and found[0] is not None:
                gathered[kind] = [
                    [0.0] * len(found[0]) if each is None else each.tolist() for each in found
                ]
        return gathered

    def after(self, state: AlarmState, evidence: Evidence, name: str) -> AlarmState:
        """Return the state once the next batch is added. A kind without evidence stays as it is."""
        histories, alarms = dict(state.histories), {alarm.kind: alarm for alarm in state.alarms}
        for kind, sums in evidence.items():
            history = histories.get(kind, History()).with_batch(sums, name)
            current = alarms.pop(kind, None)
            if current is not None and (recovered := self._recovery(current, history)) is not None:
                history, current = history.forgetting(recovered, current.group or None), None
            histories[kind] = history
            found = self._scan(kind, history, current.raised_at if current else history.last_number)
            if alarm := found or current:
                alarms[kind] = alarm
        return AlarmState(histories, tuple(alarms[kind] for kind in KINDS if kind in alarms))

    def _detectors(self, kind: Kind) -> Sequence[tuple[Group, Detector]]:
        return getattr(self, kind)

    def _scan(self, kind: Kind, history: History, raised_at: int) -> Alarm | None:
        """Test the last batch, the last two, and so on; the union bound holds the error rate."""
        detectors, windows = self._detectors(kind), history.windows()
        budget = self.false_alarm_rate / _BATCHES_PER_BUDGET
        if not any(
            own.could_alarm(windows[:, at], budget) for at, (_, own) in enumerate(detectors)
        ):
            return None
        ranks = np.arange(1, len(windows) + 1)
        level = budget / (ranks * (ranks + 1))
        tests = [detector.test(windows[:, index]) for index, (_, detector) in enumerate(detectors)]
        fired = []
        for index, found in enumerate(tests):
            share = _SHARES[kind][1] / (len(detectors) - 1) if index else _SHARES[kind][0]
            firing = (found.p_value < level * share) & (found.effect >= self._material(kind, index))
            if firing.any():
                # The window that stands out most from noise is the likeliest to start at the
                # change; the shortest tells how things are now.
                strength = np.where(firing, found.effect / found.error, -1)
                likeliest, latest = int(strength.argmax()), int(firing.argmax())
                fired.append((index == 0, float(strength.max()), index, likeliest, latest))
        if not fired:
            return None
        *_, index, likeliest, latest = max(fired)
        finding, step = detectors[index][1].describe(tests[index].evidence[latest], self.subject)
        finding += f", probably since {history.start_of(likeliest)}"
        if worst := index or _worst_slice(tests, latest):
            column, value = detectors[worst][0]
            finding += f"; {'only' if index else 'worst'} in {column} = {value}"
        effect = float(tests[index].effect[likeliest])
        return Alarm(kind, f"{finding}.", step, raised_at, index, effect)

    def _material(self, kind: Kind, group: int) -> float:
        """A slice must move further, since it holds only some of the rows."""
        return self._detectors(kind)[group][1].material * (_SLICE_MARGIN if group else 1)

    def _recovery(self, alarm: Alarm, history: History) -> int | None:
        """Find the shortest recent window that is fine, and clearly better than the incident."""
        detector = self._detectors(alarm.kind)[alarm.group][1]
        found = detector.test_recovery(history.windows()[:, alarm.group])
        is_better = alarm.effect - found.effect > _RECOVERY_ERRORS * found.error
        is_fine = found.effect < _RECOVERY_MARGIN * self._material(alarm.kind, alarm.group)
        recovered = is_better & is_fine & history.starts_after(alarm.raised_at)
        return int(recovered.argmax()) if recovered.any() else None


def _worst_slice(tests: list[WindowTests], window: int) -> int:
    """Find the group with the largest effect that its rows vouch for; 0 without slices."""
    assured: Array = np.array([each.effect[window] - 2 * each.error[window] for each in tests[1:]])
    return 1 + int(assured.argmax()) if len(assured) and assured.max() > 0 else 0

"""What a corrected model's alarms take over from those of the version that it replaces.

A correction restores no ranking and mends no input. So those are still held against the monitor's
reference, and their alarms stay open. How much batches ordinarily vary stays known too.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from calibmon.alarms.alarm import Alarm
from calibmon.alarms.detector import KINDS, Detector, Kind
from calibmon.alarms.evidence import Evidence
from calibmon.alarms.history import History
from calibmon.alarms.incidents import AlarmState
from calibmon.alarms.judging import Judge
from calibmon.alarms.rules import AlarmRules
from calibmon.stats.arrays import ratio
from calibmon.stats.grouping import Group

_Own = TypeVar("_Own", bound=Detector)
_UNTOUCHED = ("auroc", "flagged", "outside")  # by a correction
_NEGLIGIBLE, _MOST_LEFT = 1 / 3, 2 / 3  # of an alarm's effect


def is_mended(
    rules: AlarmRules, state: AlarmState, alarm: Alarm, pairs: Sequence[tuple[Evidence, Evidence]]
) -> bool:
    """Tell whether a correction removes what an alarm has found.

    Each pair is the evidence of one of the alarm's batches, without the correction and with it.
    """
    judge, index = Judge(rules, alarm.kind, state.histories[alarm.kind]), alarm.onset.detector
    detector = judge.detectors[index][1]
    sums = [[own[alarm.kind].sums[index] for own in pair] for pair in pairs]
    if not sums or _measure_of(detector) in _UNTOUCHED:
        return False
    before, left = detector.test(np.sum(sums, axis=0)).effect
    tolerated = _NEGLIGIBLE * before
    if alarm.kind == "calibration" and judge.varies(index):
        # A correction is made for the batches to come, and leaves these their ordinary luck.
        luck = math.sqrt(judge.change(index).variation.variance[0] / len(sums))
        tolerated = max(tolerated, min(2 * luck, _MOST_LEFT * before))
    return bool(left < max(judge.material(index), tolerated))


def follows_calibration(rules: AlarmRules, alarm: Alarm) -> bool:
    """Tell an alarm of accuracy, which calibrated scores make as high as their ranking allows."""
    return _measure_of(rules.detectors(alarm.kind)[alarm.onset.detector][1]) == "accuracy"


def inherited_rules(
    old: AlarmRules, reference: AlarmRules, held_out: AlarmRules, staying: Collection[Kind]
) -> AlarmRules:
    """Combine the rules of the reference and of the held-out rows, both under the correction.

    A kind whose alarm is `staying` keeps its standard. Every detector keeps its place, by which
    histories and periods know it.
    """
    rules = replace(
        old,
        distributions=_in_place(old.distributions, reference.distributions),
        alert_rate=_in_place(old.alert_rate, reference.alert_rate),
        class_shares=_in_place(old.class_shares, reference.class_shares),
    )
    periods = dict(old.periods)
    if _names(old, "confidence") == _names(reference, "confidence") and reference.periods:
        periods["confidence"] = reference.periods["confidence"]
    for kind in ("calibration", "performance"):
        if not old.detectors(kind):
            detectors = getattr(held_out, kind)
            periods |= {own: held_out.periods[own] for own in held_out.periods if own == kind}
        else:
            others = () if kind in staying else getattr(held_out, kind)
            detectors = _in_place(getattr(old, kind), others)
        changed: dict[str, Any] = {kind: detectors}
        rules = replace(rules, **changed)
    return replace(rules, periods=periods)


def inherited_state(
    old: AlarmRules, new: AlarmRules, start: AlarmState, end: AlarmState, staying: Collection[Kind]
) -> AlarmState:
    """Return the state to go on from. The old version was watched from `start` to `end`."""
    histories, alarms = {}, {alarm.kind: alarm for alarm in end.alarms}
    for kind in filter(end.histories.__contains__, KINDS):
        history, pairs = (
            end.histories[kind],
            zip(old.detectors(kind), new.detectors(kind), strict=True),
        )
        firsts = [start.histories.get(kind, History()).last_number + 1]
        firsts += [alarms[kind].onset.began_at] if kind in alarms else []
        stretches = sorted(
            {0, *(history.last_number - max(first, firsts[0]) + 1 for first in firsts)}
        )
        touched, rebased = set(), set()
        for at, ((_, before), (_, after)) in enumerate(pairs):
            if _measure_of(before) not in _UNTOUCHED:
                touched.add(at)
            if kind != "confidence" and before != after:
                rebased.add(at)
        histories[kind] = _centred(_without_sums(history, touched), rebased, stretches)
    kept = tuple(alarm for alarm in end.alarms if alarm.kind in staying)
    return AlarmState(histories, kept, end.inputs)


def _measure_of(detector: Detector) -> str:
    return getattr(detector, "share", getattr(detector, "quantity", ""))


def _names(rules: AlarmRules, kind: Kind) -> list[tuple[Group, str]]:
    return [(group, _measure_of(detector)) for group, detector in rules.detectors(kind)]


def _in_place(
    old: Sequence[tuple[Group, _Own]], new: Sequence[tuple[Group, _Own]]
) -> tuple[tuple[Group, _Own], ...]:
    others = {(group, _measure_of(own)): own for group, own in new}
    return tuple(
        (group, own if (name := _measure_of(own)) in _UNTOUCHED else others.get((group, name), own))
        for group, own in old
    )


def _without_sums(history: History, detectors: set[int]) -> History:
    buckets = (
        replace(
            own, sums=[[0.0] * len(v) if at in detectors else v for at, v in enumerate(own.sums)]
        )
        for own in history.buckets
    )
    return replace(history, buckets=tuple(buckets))


def _centred(history: History, detectors: set[int], stretches: Sequence[int]) -> History:
    """Take each stretch's level out of some detectors' signals, which leaves their variation.

    `stretches` has their bounds, counted from the newest batch.
    """
    signals = [list(seen.signals) for seen in history.recent]
    for first, stop in pairwise(stretches):
        for at in detectors:
            if present := [own for own in signals[first:stop] if own and own[at]]:
                values, precision = np.split(np.array([own[at] for own in present]), 2, axis=1)
                values = values - ratio((values * precision).sum(0), precision.sum(0))
                for own, row in zip(present, np.hstack([values.round(4), precision]), strict=True):
                    own[at] = row.tolist()
    recent = (replace(seen, signals=own) for seen, own in zip(history.recent, signals, strict=True))
    return replace(history, recent=tuple(recent))

"""What a corrected model's alarms take over from those of the version that it replaces.

A correction restores no ranking and mends no input. So those are still held against the monitor's
reference, and their alarms stay open. How much batches ordinarily vary stays known too.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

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
    if alarm.kind == "calibration" and judge.history.recent and judge.varies(index):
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

    A kind whose alarm is `staying` keeps its standard. Only the promise is always the version's.
    """
    promised = tuple(own for own in held_out.performance if own[1].share == "accepted")
    performance = [
        own for own in old.performance or held_out.performance if own[1].share != "accepted"
    ]
    rules = replace(
        old,
        calibration=_in_place(
            old.calibration or held_out.calibration,
            () if "calibration" in staying else held_out.calibration,
        ),
        performance=promised
        + _in_place(performance, () if "performance" in staying else held_out.performance),
        distributions=_in_place(old.distributions, reference.distributions),
        alert_rate=_in_place(old.alert_rate, reference.alert_rate),
        class_shares=_in_place(old.class_shares, reference.class_shares),
    )
    periods = {}
    for kind in KINDS:
        # Signals without labels depend on the correction, but those with labels hardly vary by it.
        sources = [reference] * (kind == "confidence") + [old, held_out]
        source = next((own for own in sources if kind in own.periods and own.detectors(kind)), None)
        if source is not None:
            places = _places(source, rules, kind)
            periods[kind] = tuple(
                replace(own, signals=[_moved(each, places) for each in own.signals])
                for own in source.periods[kind]
            )
    return replace(rules, periods=periods)


def inherited_state(
    old: AlarmRules, new: AlarmRules, start: AlarmState, end: AlarmState, staying: Collection[Kind]
) -> AlarmState:
    """Return the state to go on from. The old version was watched from `start` to `end`."""
    histories, alarms = {}, {alarm.kind: alarm for alarm in end.alarms}
    for kind, history in end.histories.items():
        places, before = _places(old, new, kind), old.detectors(kind)
        # The level of the signals may have moved at the last promotion, and at the alarm's start.
        own = history.last_number - start.histories.get(kind, History()).last_number
        alarmed = history.last_number - alarms[kind].onset.began_at + 1 if kind in alarms else 0
        kept = [
            at if at is not None and _measure_of(before[at][1]) in _UNTOUCHED else None
            for at in places
        ]
        rebased = [
            at
            for at, place in enumerate(places)
            if kind != "confidence"
            and place is not None
            and before[place] != new.detectors(kind)[at]
        ]
        if places:
            history = _rearranged(history, kept, places)
            histories[kind] = _centred(history, rebased, sorted({0, min(alarmed, own), own}))
        if kind in alarms and alarms[kind].onset.detector in places:
            onset = alarms[kind].onset
            alarms[kind] = replace(
                alarms[kind], onset=replace(onset, detector=places.index(onset.detector))
            )
        else:
            alarms.pop(kind, None)
    return AlarmState(
        histories, tuple(own for k, own in alarms.items() if k in staying), end.inputs
    )


def _measure_of(detector: Detector) -> str:
    return getattr(detector, "share", getattr(detector, "quantity", ""))


def _places(old: AlarmRules, new: AlarmRules, kind: Kind) -> list[int | None]:
    """Return where each of the new detectors stood among the old, if it did."""
    known = {(g, _measure_of(own)): at for at, (g, own) in enumerate(old.detectors(kind))}
    return [known.get((group, _measure_of(own))) for group, own in new.detectors(kind)]


def _moved(signals: list[list[float]], places: Sequence[int | None]) -> list[list[float]]:
    """The scores' own signals stay at the end."""
    return signals and [*([] if at is None else signals[at] for at in places), signals[-1]]


def _in_place(
    old: Sequence[tuple[Group, _Own]], new: Sequence[tuple[Group, _Own]]
) -> tuple[tuple[Group, _Own], ...]:
    others = {(group, _measure_of(own)): own for group, own in new}
    return tuple(
        (group, own if (name := _measure_of(own)) in _UNTOUCHED else others.get((group, name), own))
        for group, own in old
    )


def _rearranged(
    history: History, of_sums: Sequence[int | None], of_signals: Sequence[int | None]
) -> History:
    buckets = (
        replace(
            own, sums=[[0.0] * len(own.sums[0]) if at is None else own.sums[at] for at in of_sums]
        )
        for own in history.buckets
    )
    recent = (replace(seen, signals=_moved(seen.signals, of_signals)) for seen in history.recent)
    return History(tuple(buckets), tuple(recent))


def _centred(history: History, detectors: Sequence[int], stretches: Sequence[int]) -> History:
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

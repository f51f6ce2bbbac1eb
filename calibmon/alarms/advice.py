"""The next step follows from all the open alarms together, since one cause may raise several."""

from collections.abc import Sequence
from dataclasses import replace

from calibmon.alarms.alarm import Alarm

RECALIBRATE = "calibmon recalibrate"
RETRAIN = "retrain the model, since no correction restores a ranking"
RETRAIN_IF_IT_MATTERS = "retrain the model if the loss matters, since no correction restores it"
AFTER_A_LOSS = (
    "choose a new threshold, or retrain the model, since the rows themselves have changed"
)
WAIT = "wait for the missing labels, since a correction fitted on those that are in could be biased"
SEE_THE_INPUTS = "see in the batch's report which inputs moved, and whether they were meant to"
NO_INPUT_EXPLAINS = (
    "check what produces the scores and where the rows come from, since no one input explains this"
)
_NEW_REFERENCE = "give a new reference with calibmon init --replace --reference FILE"
AFTER_STRANGE_ROWS = (
    "find where the strange rows in the batch's report come from; if they are a mistake, mend the "
    f"feed and withdraw their batches, and if they are the new normal, {_NEW_REFERENCE}"
)
_THEN_WITHDRAW = f", and run calibmon withdraw --broken; if the change is meant, {_NEW_REFERENCE}"
_LEAST_RANKING_KEPT = 0.55  # of the AUROC above one half
_CAUSES_FIRST = ("input", "ood", "calibration", "performance", "confidence")


def mend_and_withdraw(columns: Sequence[str]) -> str:
    return f"mend the feed of {', '.join(f'`{name}`' for name in columns)}{_THEN_WITHDRAW}"


def after_a_loss_of_auroc(before: float, now: float) -> str:
    """Noisier outcomes lower AUROC and the slope alike, and then a correction still helps."""
    is_lost = now - 0.5 < _LEAST_RANKING_KEPT * (before - 0.5)
    return RETRAIN if is_lost else RETRAIN_IF_IT_MATTERS


def advised(alarms: tuple[Alarm, ...]) -> tuple[Alarm, ...]:
    """Give each alarm the step of the one that explains it."""
    return tuple(replace(alarm, next=_leader(alarm, alarms).next) for alarm in alarms)


def _leader(alarm: Alarm, alarms: Sequence[Alarm]) -> Alarm:
    """Return the alarm that names this one's cause best, which may be itself."""
    by_kind = {each.kind: each for each in alarms}
    if broken := broken_input(alarms):
        return broken
    strange = by_kind.get("ood")
    if strange is not None and alarm.kind != "input" and _began_together(alarm, strange):
        return strange
    calibration, performance = by_kind.get("calibration"), by_kind.get("performance")
    if calibration is None or performance is None:
        return alarm
    if alarm.kind == "calibration" and performance.next == RETRAIN:
        return _leader(performance, alarms)
    return _leader(calibration, alarms) if alarm.next == AFTER_A_LOSS else alarm


def incident_of(alarm: Alarm, alarms: Sequence[Alarm]) -> Alarm:
    """Return the alarm that stands for all those that began with this one and share its step."""
    alike = (each for each in alarms if each.next == alarm.next and _began_together(alarm, each))
    return min(alike, key=lambda each: _CAUSES_FIRST.index(each.kind))


def broken_input(alarms: Sequence[Alarm]) -> Alarm | None:
    """Return an `input` alarm that nobody has acknowledged."""
    return next((each for each in alarms if each.kind == "input" and not each.acknowledged), None)


def _began_together(first: Alarm, second: Alarm) -> bool:
    return first.since == second.since or first.opened_by == second.opened_by


def without_a_monitor(alarms: tuple[Alarm, ...]) -> tuple[Alarm, ...]:
    """Leave out the commands that only a monitor has."""
    return tuple(
        replace(alarm, next=alarm.next.replace(_THEN_WITHDRAW, ", and measure again"))
        for alarm in alarms
    )

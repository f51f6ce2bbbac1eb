"""Recording that someone knows of an alarm, so that it stops asking for attention."""

from dataclasses import replace

from calibmon.alarms.alarm import Acknowledgement
from calibmon.alarms.detector import KINDS
from calibmon.clock import now
from calibmon.errors import CalibmonError, Refused, listing
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.pipeline.publishing import Publication, publish
from calibmon.reports.document import Document, as_markdown
from calibmon.reports.wording import alarm_advice
from calibmon.results import Acknowledged
from calibmon.state.events import Action
from calibmon.store.runs import login_name

_LONGEST_TEXT = 500


def acknowledge(monitor: OpenMonitor, kind: str | None, note: str, by: str | None) -> Acknowledged:
    if kind is not None and kind not in KINDS:
        raise CalibmonError(
            f"There is no alarm of the kind {kind!r}. Give one of {listing(KINDS)}."
        )
    if not (by := by or login_name()):
        raise CalibmonError("This account has no login name. Give yours with --by.")
    if max(len(note), len(by)) > _LONGEST_TEXT:
        raise CalibmonError(f"A note or a name may have {_LONGEST_TEXT} characters. Shorten it.")
    while True:
        head = monitor.head_for_writing()
        chosen = [alarm for alarm in head.state.alarms if kind in (None, alarm.kind)]
        if not chosen:
            raise Refused(f"There is no open alarm{f' of {kind}' if kind else ''} to acknowledge.")
        given = {str(own.kind): Acknowledgement(by, note, now(), own.severity) for own in chosen}
        state = replace(head.state, acknowledgements=head.state.acknowledgements | given)
        told = Document(
            f"Acknowledged: {', '.join(given)}",
            alarm_advice(state.alarms),
            ["An acknowledged alarm gives no exit status 3, unless it grows materially worse."],
        )
        with monitor.draft(head, "acknowledgement", f"acknowledged: {', '.join(given)}") as draft:
            params = {"by": by, "note": note, "kinds": ", ".join(given)}
            publish(draft.run, Publication(as_markdown(told), params=params), now())
            why = f": {note}" if note else ""
            draft.commit(state, action=Action(now(), by, f"acknowledged {', '.join(given)}{why}"))
        if draft.event is not None:
            break
    return Acknowledged(tuple(given), by, note, draft.run.id, state.alarms, describe=lambda: told)

"""Taking a bad batch out of a monitor, as if it had never come."""

from dataclasses import replace

from calibmon.clock import now
from calibmon.monitor.history import batch_called
from calibmon.monitor.open_monitor import OpenMonitor
from calibmon.monitor.replay import with_batches
from calibmon.pipeline.publishing import Publication, publish
from calibmon.reports.document import Document, as_markdown
from calibmon.reports.wording import alarm_advice
from calibmon.results import Withdrawal
from calibmon.state.batch import Batch
from calibmon.state.events import State


def withdraw(monitor: OpenMonitor, name: str) -> Withdrawal:
    while True:
        head = monitor.head_for_writing()
        batch = batch_called(monitor.timeline(head.state), name)
        if batch.withdrawn:
            return _result(batch, head.state, is_new=False)
        with monitor.draft(head, "withdrawal", f"withdrawal: {batch.name}", batch.run_id) as draft:
            state, restated = with_batches(
                head.state, [replace(batch, withdrawn=True)], draft.files
            )
            told = Document(
                f"{batch.name} was withdrawn",
                verdict=["The charts of this run show the monitor's history without it."],
                links={"The batch": draft.run.sibling(batch.run_id).link()},
            )
            publish(draft.run, Publication(as_markdown(told)), now())
            catalogue = replace(state.catalogued, withdrawals=state.catalogued.withdrawals + 1)
            state = replace(state, catalogue=catalogue, redrawn_charts=draft.run.id)
            draft.commit(state, restated=[batch.position, *restated])
        if draft.event is not None:
            return _result(batch, draft.event.state, is_new=True)


def _result(batch: Batch, state: State, is_new: bool) -> Withdrawal:
    document = Document(
        f"{batch.name} {'is' if is_new else 'was already'} withdrawn",
        alarm_advice(state.alarms),
        verdict=[
            *([] if state.alarms else ["No alarm."]),
            "It counts towards no alarm, chart or correction. Watch the mended delivery next, even "
            "if you have already: any rows that it shares with this batch will then count.",
        ],
    )
    return Withdrawal(
        batch.name, batch.run_id, is_new, state.status, state.alarms, describe=lambda: document
    )

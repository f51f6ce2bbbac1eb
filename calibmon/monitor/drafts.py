"""An event on its way into the history: it is planned in a run of its own, and then committed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from calibmon.clock import now
from calibmon.errors import CalibmonError
from calibmon.monitor.new_files import NewFiles, new_files
from calibmon.state.batch import Outcome
from calibmon.state.events import Event, EventKind, State
from calibmon.store.formats import EVENT_FILE
from calibmon.store.ledger import Ledger
from calibmon.store.runs import Run


@dataclass
class Draft:
    ledger: Ledger
    head: Event | None
    kind: EventKind
    key: str
    run: Run
    files: NewFiles
    event: Event | None = None  # once it is committed

    def commit(
        self,
        state: State,
        measured: Sequence[int] = (),
        restated: Sequence[int] = (),
        outcome: Outcome | None = None,
    ) -> None:
        """Make `state` the monitor's, unless another process has changed the monitor first."""
        before = self.head.state if self.head else State()
        ongoing = before.incidents if state.baselines == before.baselines else {}
        incidents = {str(each.kind): ongoing.get(each.kind, self.run.id) for each in state.alarms}
        event = Event(
            run_id=self.run.id,
            kind=self.kind,
            key=self.key,
            previous=self.head.run_id if self.head else self.ledger.root.id,
            time=now(),
            state=replace(state, incidents=incidents),
            measured=tuple(measured),
            restated=tuple(restated),
            outcome=outcome,
        )
        self.files.add(self.files.own(EVENT_FILE), event)
        for folder in self.files.folder.iterdir():
            self.ledger.files.upload(folder.name, folder)
        if self.ledger.commit(event):
            self.event = event


@contextmanager
def drafting(
    ledger: Ledger, head: Event | None, kind: EventKind, name: str, key: str
) -> Iterator[Draft]:
    """Give a draft, and clear its run away if it was refused or lost a race."""
    run = ledger.begin(kind, name, key)
    with new_files(ledger.files, run.id) as files, ledger.unless_overtaken(run):
        draft = Draft(ledger, head, kind, key, run, files)
        try:
            yield draft
        except CalibmonError:
            if draft.event is None:
                run.delete()
            raise
        if draft.event is None:
            run.delete()

"""An event on its way into the history: it is planned in a run of its own, and then committed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from calibmon.clock import now
from calibmon.errors import CalibmonError
from calibmon.monitor.new_files import NewFiles, new_files
from calibmon.state.batch import Outcome
from calibmon.state.events import Action, Cleared, Event, EventKind, State
from calibmon.store.formats import BASELINE_FILE, EVENT_FILE, LASTING_FILES
from calibmon.store.ledger import Ledger
from calibmon.store.runs import Run, login_name

_LOGGED = ("reference", "withdrawal", "promotion", "rollback", "acknowledgement")
_LOGGED_ACTIONS = 200
_LASTING = {"reference": (BASELINE_FILE, EVENT_FILE), "promotion": LASTING_FILES}


@dataclass
class Draft:
    ledger: Ledger
    head: Event | None
    kind: EventKind
    name: str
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
        action: Action | None = None,
    ) -> None:
        """Make `state` the monitor's, unless another process has changed the monitor first."""
        if self.kind in _LOGGED:
            action = action or Action(now(), login_name() or "unknown", self.name)
            state = replace(state, log=(*state.log, action)[-_LOGGED_ACTIONS:])
        event = Event(
            run_id=self.run.id,
            kind=self.kind,
            key=self.key,
            previous=self.head.run_id if self.head else self.ledger.root.id,
            time=now(),
            state=self._with_incidents(state),
            measured=tuple(measured),
            restated=tuple(restated),
            outcome=outcome,
        )
        self.files.add(self.files.own(EVENT_FILE), event)
        stored = self.ledger.files
        for file in map(self.files.own, _LASTING.get(self.kind, (EVENT_FILE,))):
            with stored.fetched(file) as path:
                self.files.add_copy(stored.lasting_copy(file), path)
        for folder in self.files.folder.iterdir():
            self.ledger.files.upload(folder.name, folder)
        if self.ledger.commit(event):
            self.event = event

    def _with_incidents(self, state: State) -> State:
        """Carry open incidents on. One that outgrows its acknowledgement opens anew."""
        before = self.head.state if self.head else State()
        still_open = {str(alarm.kind) for alarm in state.alarms}
        cleared = {own.kind: own for own in before.cleared}
        for kind in before.incidents.keys() - still_open:
            cleared[kind] = Cleared(kind, before.incidents[kind], now())
        state = replace(state, cleared=tuple(cleared[kind] for kind in sorted(cleared)))
        if state.baselines != before.baselines and self.kind != "promotion":
            before, state = State(), replace(state, acknowledgements={})
        incidents, acknowledgements = {}, {}
        for alarm in state.alarms:
            kind, has_outgrown = str(alarm.kind), alarm.kind in state.acknowledgements
            if alarm.acknowledgement is not None:
                acknowledgements[kind], has_outgrown = alarm.acknowledgement, False
            incidents[kind] = (
                self.run.id if has_outgrown else before.incidents.get(kind, self.run.id)
            )
        return replace(state, incidents=incidents, acknowledgements=acknowledgements)


@contextmanager
def drafting(
    ledger: Ledger, head: Event | None, kind: EventKind, name: str, key: str
) -> Iterator[Draft]:
    """Give a draft, and clear its run away if it was refused or lost a race."""
    run = ledger.begin(kind, name, key, head.run_id if head else "")
    with new_files(ledger.files, run.id) as files, ledger.unless_overtaken(run):
        draft = Draft(ledger, head, kind, name, key, run, files)
        try:
            yield draft
        except CalibmonError:
            if draft.event is None:
                run.delete()
            raise
        if draft.event is None:
            run.delete()

"""An open monitor: its current baseline, its model, and the one way to add to its history."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mlflow.exceptions import MlflowException

from calibmon.errors import CalibmonError
from calibmon.scoring.scorer import Scorer
from calibmon.scratch import scratch
from calibmon.settings import FIXED, Settings, parse_settings
from calibmon.stats.classes import Spellings
from calibmon.store import formats, models
from calibmon.store.basis import Basis
from calibmon.store.formats import Baseline, Entry, Event, EventKind, Result, State
from calibmon.store.ledger import Ledger
from calibmon.store.models import LoadedModel
from calibmon.store.runs import Run
from calibmon.store.tracking import connect
from calibmon.workflows.presenting import now
from calibmon.workflows.publishing import publish
from calibmon.workflows.scored import scorer_for
from calibmon.workflows.webhook import notify

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Change:
    """What an event does to a monitor."""

    state: State
    entries: tuple[Entry, ...] = ()
    result: Result | None = None


class Monitor:
    def __init__(self, ledger: Ledger, given: Mapping[str, Any]) -> None:
        self.ledger, self.client = ledger, ledger.root.client
        self._given = {name: value for name, value in given.items() if value is not None}
        self._baselines: dict[str, Baseline] = {}
        self._basis: tuple[str, Basis] | None = None
        self._model: tuple[str, LoadedModel | None, Scorer] | None = None

    @classmethod
    def open(cls, given: Mapping[str, Any]) -> "Monitor":
        name = parse_settings(given).monitor
        if name is None:
            raise CalibmonError(
                "No monitor is chosen. Run calibmon init in this folder, or give --monitor NAME."
            )
        return cls(Ledger.open(connect(), name), given)

    def last_event(self) -> Event | None:
        """Whoever comes next finishes the work of a process that died after its commit."""
        event, is_published = self.ledger.head()
        if event is not None and not is_published:
            publish(self.ledger, event, self.baseline)
        return event

    def head(self) -> Event:
        event = self.last_event()
        if event is None:
            raise CalibmonError(
                f"The monitor {self.ledger.name!r} has no reference yet. Run calibmon init again."
            )
        return event

    def run(self, run_id: str) -> Run:
        return self.ledger.root.sibling(run_id)

    def baseline(self, run_id: str) -> Baseline:
        if run_id not in self._baselines:
            with scratch() as folder:
                file = self.run(run_id).download(formats.BASELINE_FILE, folder)
                self._baselines[run_id] = formats.read_json(file, Baseline)
        return self._baselines[run_id]

    def basis(self, run_id: str) -> Basis:
        if self._basis is None or self._basis[0] != run_id:
            self._basis = run_id, Basis.load(self.baseline(run_id), self.run(run_id))
        return self._basis[1]

    def model(self, run_id: str) -> tuple[LoadedModel | None, Scorer]:
        """It stays loaded until the baseline changes."""
        if self._model is None or self._model[0] != run_id:
            ref = self.baseline(run_id).model
            model = models.load_same(self.client, ref) if ref else None
            self._model = run_id, model, scorer_for(model, self.settings(run_id))
        return self._model[1:]

    def settings(self, run_id: str) -> Settings:
        """Those of this call over those stored at init."""
        baseline = self.baseline(run_id)
        stored = parse_settings(baseline.settings)
        settings = parse_settings(baseline.settings | self._given)
        score_spec = baseline.output_spec.score_spec
        if (
            settings.positive is not None
            and Spellings(score_spec.classes).find(settings.positive) == score_spec.positive
        ):
            settings = replace(settings, positive=stored.positive)
        for name in FIXED:
            if getattr(settings, name) != getattr(stored, name):
                raise CalibmonError(
                    f"`{name}` was fixed when the monitor was made, so that its batches stay "
                    "comparable. Leave it out, or change it with calibmon init --replace."
                )
        return settings

    def append(
        self,
        kind: EventKind,
        name: str,
        key: str,
        needless: Callable[[Event | None], Outcome | None],
        prepare: Callable[[State, Run], Change],
    ) -> Event | Outcome:
        """Add an event, unless `needless` gives an outcome for the monitor as it now stands.

        `prepare` fills the event's run, and is called again whenever another process got in first.
        """
        run = None
        while True:
            head = self.last_event()
            if (outcome := needless(head)) is not None:
                if run is not None:
                    self.ledger.discard(run.id)
                self.tell_webhook(head)
                return outcome
            run = run or self.ledger.begin(kind, name, key)
            try:
                event = self._prepared(kind, key, head, run, prepare)
            except MlflowException:
                # The winner of a race for the same event clears its rivals' runs away.
                if not self.ledger.is_discarded(run.id):
                    raise
                run = None
                continue
            except CalibmonError:
                self.ledger.discard(run.id)
                raise
            if self.ledger.commit(event):
                publish(self.ledger, event, self.baseline)
                self.tell_webhook(event)
                return event

    def tell_webhook(self, event: Event | None) -> None:
        if event is not None and (url := self._given.get("webhook")):
            notify(url, self.ledger, event)

    def _prepared(
        self,
        kind: EventKind,
        key: str,
        head: Event | None,
        run: Run,
        prepare: Callable[[State, Run], Change],
    ) -> Event:
        before = head.state if head else State()
        change = prepare(before, run)
        ongoing = before.incidents if change.state.baselines == before.baselines else {}
        incidents = {str(a.kind): ongoing.get(a.kind, run.id) for a in change.state.standing.alarms}
        previous = head.run_id if head else self.ledger.root.id
        event = Event(
            run.id,
            kind,
            key,
            previous,
            now(),
            replace(change.state, incidents=incidents),
            change.entries,
            change.result,
        )
        with scratch() as folder:
            formats.write_json(folder / formats.EVENT_FILE, event)
            run.upload(folder)
        return event

"""A monitor's history: a chain of runs, one per event, to which any process can add exactly once.

An event's run is prepared in full, and is then committed by one atomic write: the parameter
`next` on the event before it, which MLflow lets only one writer set. A run that is never
committed counts for nothing. A committed run is marked finished once it has been published.

Users may delete any event's run for good. The monitor's own run then stands in for it: it has a
copy of the event, and takes the parameter.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run as RunInfo
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from calibmon.errors import CalibmonError, nearest
from calibmon.state.batch import FileRef
from calibmon.state.events import Event, EventKind
from calibmon.store import formats
from calibmon.store.failures import is_missing, unless_gone
from calibmon.store.files import MonitorFiles
from calibmon.store.runs import Run, experiment_id
from calibmon.store.tracking import machine_lock

_EXPERIMENT_PREFIX = "calibmon/"
KIND, KEY = "calibmon.kind", "calibmon.key"
_HEAD, _NEXT, _PREVIOUS = "calibmon.head", "calibmon.next", "calibmon.previous"


class Ledger:
    def __init__(self, name: str, root: Run) -> None:
        self.name, self.root = name, root
        self._client, self.files = root.client, MonitorFiles(root)
        self._last: Event | None = None

    @classmethod
    def open(cls, client: MlflowClient, name: str) -> "Ledger":
        if (ledger := cls.find(client, name)) is None:
            raise CalibmonError(
                f"There is no monitor {name!r} in this tracking "
                f"store.{nearest(name, set(monitor_names(client)) - {name})} "
                "Check MLFLOW_TRACKING_URI, or make it with calibmon init."
            )
        return ledger

    @classmethod
    def find(cls, client: MlflowClient, name: str) -> "Ledger | None":
        experiment = client.get_experiment_by_name(_EXPERIMENT_PREFIX + name)
        root = experiment and _find_root(client, experiment_id(client, experiment.name))
        return cls(name, root) if root else None

    @classmethod
    def create(cls, client: MlflowClient, name: str) -> "Ledger":
        """Make a monitor's experiment and run, or open them if they are there."""
        experiment = experiment_id(client, _EXPERIMENT_PREFIX + name)
        with machine_lock("new monitor"):
            if _find_root(client, experiment) is None:
                Run.start(client, experiment, name, {KIND: "monitor", "calibmon.monitor": name})
        ledger = cls.open(client, name)  # between machines, the oldest run wins
        ledger.root.finish()
        return ledger

    def head(self) -> tuple[Event | None, bool]:
        """Return the last event, and whether it has been published."""
        run = self._run(self._last.run_id) if self._last else None
        if run is None:
            run = self._client.get_run(self.root.id)
        run_id = run.data.tags.get(_HEAD, run.info.run_id)
        run = run if run_id == run.info.run_id else self._run(run_id)
        while later := run.data.params.get(_NEXT) if run else self._after_gone(run_id):
            run_id, run = later, self._run(later)
        if run and run.info.lifecycle_stage != "active":  # only an active run can be claimed
            self._client.restore_run(run_id)
        if run_id == self.root.id:
            return None, True
        if self._last is None or self._last.run_id != run_id:
            self._last = self.read(run_id)
        return self._last, run is None or run.info.status == "FINISHED"

    def _run(self, run_id: str) -> RunInfo | None:
        with unless_gone():
            return self._client.get_run(run_id)
        return None

    def _after_gone(self, run_id: str) -> str | None:
        """Find the event after one whose run has been collected, and its parameters with it."""
        if claimed := self.root.params_and_tags()[0].get(f"{_NEXT}.{run_id}"):
            return claimed
        condition = f"tags.`{_PREVIOUS}` = '{run_id}' AND attributes.status = 'FINISHED'"
        found = self._client.search_runs([self.root.experiment_id], condition, ViewType.ALL, 1)
        return found[0].info.run_id if found else None

    def read(self, run_id: str) -> Event:
        with unless_gone():
            return self.files.read(FileRef(run_id, formats.EVENT_FILE), Event)
        raise self._broken()

    def as_written(self, head: Event) -> Iterator[dict[str, Any]]:
        """Give the unmigrated fields of each batch's and labels file's event that is still there.

        They are searched for, since a run that is gone breaks the chain.
        """
        found = (run.info.run_id for kind in ("batch", "labels") for run in self.search(kind))
        for run_id in {head.run_id, head.state.reference_id, *found}:
            with unless_gone(), self.files.fetched(FileRef(run_id, formats.EVENT_FILE)) as path:
                fields = formats.read_as_written(path)
                if fields["format_version"] == 1:
                    yield fields

    def begin(self, kind: str, name: str, key: str = "", previous: str = "") -> Run:
        tags = {
            _PREVIOUS: previous,
            KIND: kind,
            KEY: key,
            "calibmon.monitor": self.name,
            "mlflow.parentRunId": self.root.id,
        }
        return Run.start(self._client, self.root.experiment_id, name, tags)

    def commit(self, event: Event) -> bool:
        """Commit an event whose files are in its run, and tell whether it was the first to try."""
        try:
            committed = self.root.sibling(event.previous).claim(_NEXT, event.run_id)
        except MlflowException as error:
            if not is_missing(error):
                raise
            committed = self.root.claim(f"{_NEXT}.{event.previous}", event.run_id)
        if committed:
            self._last = event
        return committed

    def mark_published(self, event: Event) -> None:
        """Finish an event's run, and clear away attempts at the same event that died or lost."""
        for rival in self.search(event.kind, event.key, "RUNNING", ViewType.ACTIVE_ONLY):
            if rival.info.run_id != event.run_id:
                self.root.sibling(rival.info.run_id).delete()
        self.root.log_facts({}, {_HEAD: event.run_id})
        self.root.sibling(event.run_id).finish()

    @contextmanager
    def unless_overtaken(self, run: Run) -> Iterator[None]:
        """Swallow failed writes to a run that the winner of a race for the same event cleared."""
        try:
            yield
        except MlflowException:
            if not run.is_deleted():
                raise

    def published(self, kind: EventKind, key: str) -> str | None:
        """Return the run of such an event. Call `head` first, and publish that."""
        return next((run.info.run_id for run in self.search(kind, key)), None)

    def search(
        self, kind: str, key: str | None = None, status: str = "FINISHED", view: int = ViewType.ALL
    ) -> Iterator[RunInfo]:
        """Give runs, oldest first. Kinds and keys are calibmon's own, never a user's text."""
        condition = f"tags.`{KIND}` = '{kind}' AND attributes.status = '{status}'"
        condition += "" if key is None else f" AND tags.`{KEY}` = '{key}'"
        token = None
        while True:
            page = self._client.search_runs(
                [self.root.experiment_id],
                condition,
                view,
                500,
                ["attributes.start_time ASC"],
                token,
            )
            yield from page
            if not (token := page.token):
                return

    def _broken(self) -> CalibmonError:
        if (folder := self.root.local_folder()) is not None and not folder.exists():
            return CalibmonError(
                f"MLflow keeps the files of the monitor {self.name!r} in {folder}, which is not "
                "there. If a folder was renamed or moved, move it back, or put a link to it in its "
                "old place."
            )
        return CalibmonError(
            f"A run of the monitor {self.name!r} is gone for good, or its artifacts are. Restore "
            "it from a backup, or start a monitor under another `name`."
        )


def monitor_names(client: MlflowClient) -> list[str]:
    """Return the name of every experiment that may hold a monitor."""
    names, token = [], None
    while True:
        page = client.search_experiments(
            filter_string=f"name LIKE '{_EXPERIMENT_PREFIX}%'", page_token=token
        )
        names += [each.name for each in page if each.name.startswith(_EXPERIMENT_PREFIX)]
        if not (token := page.token):
            return sorted(name.removeprefix(_EXPERIMENT_PREFIX) for name in names)


def _find_root(client: MlflowClient, experiment: str) -> Run | None:
    order = ["attributes.start_time ASC", "attributes.run_id ASC"]
    found = client.search_runs([experiment], f"tags.`{KIND}` = 'monitor'", ViewType.ALL, 1, order)
    if found and found[0].info.lifecycle_stage != "active":
        raise CalibmonError(
            f"The monitor's run is deleted. Restore it with `mlflow runs restore --run-id "
            f"{found[0].info.run_id}`, or choose another `name`."
        )
    return Run(client, experiment, found[0].info.run_id) if found else None

"""calibmon watch without a monitor: each batch gets a run of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.reports.artifacts import write_finding
from calibmon.scratch import scratch
from calibmon.settings import parse_settings
from calibmon.store import models
from calibmon.store.runs import Run
from calibmon.store.tracking import connect
from calibmon.workflows.assessing import assess_alone
from calibmon.workflows.presenting import add_evidently, log_finding, now, result_of
from calibmon.workflows.reference import passing_basis
from calibmon.workflows.scored import score, scorer_for
from calibmon.workflows.watch import Watched


class OneLook:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._settings = settings = parse_settings(given)
        if settings.every or settings.spark:
            raise CalibmonError("`every` and `spark` need a monitor. Run calibmon init first.")
        self._client = connect()
        self._model = models.load_given(self._client, settings.model)
        self._ref = self._model.ref if self._model else None
        self._scorer, self._basis = scorer_for(self._model, settings), None
        if settings.reference is not None:
            self._basis = passing_basis(self._scorer, self._ref, settings)

    def watch(self, source: Source) -> Iterator[Watched]:
        settings, basis = self._settings, self._basis
        with scratch() as folder:
            rows = score(source, self._scorer, settings, folder, basis)
            finding, alarms = assess_alone(rows, basis, self._ref, settings)
            pictures = write_finding(folder, finding, settings.plots)
            if basis is not None:
                add_evidently(folder, rows.output.sample, basis, alarms, settings)
            run = Run.start_alone(self._client, source.name, "look")
            log_finding(run, folder, finding, alarms, pictures, self._ref, now())
            run.finish()
        yield Watched(result_of(finding, alarms, run))

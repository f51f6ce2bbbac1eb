"""calibmon's own scoring of in-memory models, for the benchmarks that need no tracking store."""

from pathlib import Path
from typing import Any

import mlflow
import pyarrow as pa
import torch

from calibmon.alarms.blaming import Arrival, after_batch
from calibmon.alarms.incidents import AlarmState
from calibmon.causes.changes import InputChange
from calibmon.inputs.sources import Source
from calibmon.pipeline.baselines import build_baseline
from calibmon.pipeline.measuring import details_of, measure_alone, measure_rows
from calibmon.pipeline.scoring import ScoredRows, score
from calibmon.scoring.records import read_tables
from calibmon.scoring.scorer import ModelScorer
from calibmon.serving.loading import load_pyfunc
from calibmon.settings import Settings
from calibmon.state.batch import LabelTerms
from calibmon.stats.report import Report


class Watcher:
    """The model is saved and loaded by MLflow, and `reference` goes through `init`'s steps."""

    def __init__(self, model: Any, reference: Any, folder: Path, **settings: Any) -> None:
        saved, quick = folder / "model", {"pip_requirements": ["mlflow"]}
        if isinstance(model, torch.nn.Module):
            mlflow.pytorch.save_model(model, saved, input_example=reference[:2], **quick)
        elif hasattr(model, "tokenizer"):
            mlflow.transformers.save_model(model, saved, **quick)
        else:
            mlflow.sklearn.save_model(model, saved, serialization_format="cloudpickle", **quick)
        self._folder, self._settings = folder, Settings(**settings)
        self.scorer = ModelScorer(load_pyfunc(str(saved)), self._settings)
        rows = score(
            Source.of(reference),
            self.scorer,
            self._settings,
            folder / "reference",
            builds_profile=True,
        )
        self.against, _ = build_baseline(rows, self.scorer, None, self._settings)

    def watch(self, batch: Any) -> tuple[Report, Any]:
        """The batch's report, and each row's novelty p-value."""
        rows = self._scored(batch)
        report = measure_alone(rows, self.against, None, self._settings)[0].report
        return report, pa.concat_tables(read_tables(rows.stored.records.path))["novelty"].to_numpy()

    def after(
        self, state: AlarmState, batch: Any, name: str
    ) -> tuple[AlarmState, tuple[InputChange, ...]]:
        """Return the alarms' state after one more batch, and that batch's `inputs`."""
        rows, baseline = self._scored(batch), self.against.baseline
        details = details_of(rows, None, self.against, self._settings)
        evidence = measure_rows(rows.stored, details.options, LabelTerms(), 0, baseline).evidence
        arrival = Arrival(name, evidence, details.inputs.evidence)
        state = after_batch(baseline.rules, state, arrival)[0].state
        return state, details.inputs.given(state.alarms).changes

    def _scored(self, batch: Any) -> ScoredRows:
        source, path = Source.of(batch), self._folder / "batch"
        return score(source, self.scorer, self._settings, path, self.against, optional=("target",))

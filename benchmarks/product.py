"""calibmon's own scoring of in-memory models, for the benchmarks that need no tracking store."""

from pathlib import Path
from typing import Any

import mlflow
import pyarrow as pa
import torch

from calibmon.inputs.sources import Source
from calibmon.pipeline.baselines import build_baseline
from calibmon.pipeline.measuring import measure_alone
from calibmon.pipeline.scoring import score
from calibmon.scoring.records import read_tables
from calibmon.scoring.scorer import ModelScorer
from calibmon.serving.loading import load_pyfunc
from calibmon.settings import Settings
from calibmon.stats.report import Report


class Watcher:
    """The model is saved and loaded by MLflow, and `reference` goes through `init`'s steps."""

    def __init__(self, model: Any, reference: Any, folder: Path, target: str | None = None) -> None:
        saved, quick = folder / "model", {"pip_requirements": ["mlflow"]}
        if isinstance(model, torch.nn.Module):
            mlflow.pytorch.save_model(model, saved, input_example=reference[:2], **quick)
        elif hasattr(model, "tokenizer"):
            mlflow.transformers.save_model(model, saved, **quick)
        else:
            mlflow.sklearn.save_model(model, saved, serialization_format="cloudpickle", **quick)
        self._folder, self._settings = folder, Settings(target=target)
        self.scorer = ModelScorer(load_pyfunc(str(saved)), self._settings)
        rows = score(
            Source.of(reference),
            self.scorer,
            self._settings,
            folder / "reference",
            builds_profile=True,
        )
        self.against, _ = build_baseline(rows, None, self._settings)

    def watch(self, batch: Any) -> tuple[Report, Any]:
        """The batch's report, and each row's novelty p-value."""
        rows = score(
            Source.of(batch),
            self.scorer,
            self._settings,
            self._folder / "batch",
            self.against,
            optional=("target",),
        )
        report = measure_alone(rows, self.against, None, self._settings)[0].report
        return report, pa.concat_tables(read_tables(rows.stored.records.path))["novelty"].to_numpy()

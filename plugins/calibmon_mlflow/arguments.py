"""An evaluation data set -> a frame and settings; the workflow's outcome -> MLflow's result."""

import io
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.models import EvaluationResult
from mlflow.models.evaluation.artifacts import (
    ImageEvaluationArtifact,
    JsonEvaluationArtifact,
    TextEvaluationArtifact,
)
from PIL import Image

from calibmon.errors import CalibmonError
from calibmon.inputs.formats import tensor_column
from calibmon.scratch import scratch
from calibmon.store.failures import failures_explained
from calibmon.store.runs import PREFIX, Links, Run
from calibmon.workflows.evaluate import evaluate
from calibmon_mlflow.mlflow_internals import knows_spark

_log = logging.getLogger("calibmon")
_ARTIFACTS: dict[str, Any] = {
    ".png": (ImageEvaluationArtifact, lambda content: Image.open(io.BytesIO(content))),
    ".json": (JsonEvaluationArtifact, json.loads),
    ".html": (TextEvaluationArtifact, bytes.decode),
    ".svg": (TextEvaluationArtifact, bytes.decode),
}


def run_evaluation(
    model: Any,
    dataset: Any,
    run_id: str,
    config: dict[str, Any],
    labelled: bool,
    model_id: str | None = None,
    predictions: str | None = None,
    **_: Any,
) -> EvaluationResult:
    frame, given = _frame_and_settings(model, dataset, config, labelled)
    if predictions is not None:
        given.setdefault("scores", predictions)
    client = MlflowClient()
    found = client.get_run(run_id)
    _tell_of_cut_spark_data(found, dataset, len(frame))
    # With a model id, MLflow logs the returned metrics itself; without one, nobody else does.
    links = None if model_id else Links(None, dataset.name, dataset.digest)
    run = Run(client, found.info.experiment_id, run_id)
    with failures_explained(), scratch() as folder:
        outcome = evaluate(run, model, frame, given, links, dataset.name, folder)
        artifacts = _artifacts(folder, f"{found.info.artifact_uri}/{outcome.folder}")
    if outcome.refusal is not None:
        _log.warning("calibmon registered nothing. %s", outcome.refusal)
    metrics = {PREFIX + name: value for name, value in outcome.metrics.items()}
    return EvaluationResult(metrics, artifacts, run_id)


def _artifacts(folder: Path, uri: str) -> dict[str, Any]:
    # MLflow saves a result's artifacts side by side, so of two with one name the upper is kept.
    by_name = {
        file.name: file for file in sorted(folder.rglob("*"), key=lambda file: -len(file.parts))
    }
    artifacts = {}
    for file in by_name.values():
        if file.suffix in _ARTIFACTS:
            kind, read = _ARTIFACTS[file.suffix]
            path = file.relative_to(folder)
            artifacts[PREFIX + path.with_suffix("").as_posix()] = kind(
                f"{uri}/{path.as_posix()}", read(file.read_bytes())
            )
    return artifacts


def _frame_and_settings(
    model: Any, dataset: Any, config: dict[str, Any], labelled: bool
) -> tuple[pd.DataFrame, dict[str, Any]]:
    given, features = dict(config), dataset.features_data
    if isinstance(features, np.ndarray):
        schema = model.metadata.get_input_schema() if hasattr(model, "metadata") else None
        is_named = schema is not None and not schema.is_tensor_spec() and schema.has_input_names()
        names = (
            schema.input_names()
            if schema and is_named and len(schema.inputs) == features.shape[1]
            else None
        )
        if dataset.feature_names and not str(dataset.feature_names[0]).startswith("feature_"):
            names = dataset.feature_names
        features = (
            pd.DataFrame(features, columns=names)
            if names
            else pd.DataFrame({"features": tensor_column(features)})
        )
    frame = features.reset_index(drop=True)
    if labelled:
        labels = np.asarray(dataset.labels_data)
        if labels.size != len(frame):
            raise CalibmonError(f"The targets have shape {labels.shape}. Give one label per row.")
        given["target"] = target = given.get("target") or dataset.targets_name or "target"
        frame[target] = labels.ravel()
    elif dataset.targets_name:
        given.setdefault("target", dataset.targets_name)
    if dataset.has_predictions:
        frame[dataset.predictions_name] = dataset.predictions_data
        given.setdefault("scores", dataset.predictions_name)
    if model is None and "scores" not in given and "monitor" not in given:
        raise CalibmonError(
            "Give mlflow.evaluate a model, or name the column of saved scores in `predictions`."
        )
    return frame, given


def _tell_of_cut_spark_data(run: Any, dataset: Any, rows: int) -> None:
    """MLflow keeps the first rows of a Spark DataFrame, which need not be like the rest."""
    if rows == dataset.SPARK_DATAFRAME_LIMIT and knows_spark(dataset):
        logged = [
            each.dataset
            for each in run.inputs.dataset_inputs
            if each.dataset.digest == dataset.digest
        ]
        if any("approx_count" in (each.profile or "") for each in logged):
            message = (
                f"mlflow.evaluate keeps only the first {rows:,} rows of a Spark DataFrame, so "
                "these numbers describe those rows alone. calibmon.spark.watch(frame, ...) "
                "measures every row."
            )
            _log.warning(message)
            MlflowClient().set_tag(run.info.run_id, "calibmon.truncated", message)

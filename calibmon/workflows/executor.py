"""What runs on Spark's executors: the local pass over one partition, and over its records."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import pyarrow as pa

from calibmon.errors import CalibmonError
from calibmon.inputs.batches import BatchReader
from calibmon.inputs.formats import arrow_frame
from calibmon.inputs.table import Table, unique_names, without_empty_rows
from calibmon.scoring.device import resolve_device
from calibmon.scoring.model_pass import Job, run_model
from calibmon.scoring.records import Records
from calibmon.scoring.scorer import Scorer
from calibmon.scratch import scratch
from calibmon.serving.novelty import Profile
from calibmon.settings import Settings
from calibmon.stats.arrays import device_for_sums
from calibmon.stats.predictions import add
from calibmon.store import models
from calibmon.store.failures import failures_explained
from calibmon.store.formats import Baseline
from calibmon.store.models import LoadedModel
from calibmon.store.runs import Run
from calibmon.workflows.scored import scorer_for

PARTS = "data/rows"

# Spark reuses its Python workers, so each loads the model once.
_loaded: dict[tuple[Any, ...], tuple[LoadedModel | None, Scorer]] = {}


@dataclass(frozen=True)
class Assignment:
    tracking_uri: str
    run_id: str  # of the run that receives the records
    name: str
    baseline: Baseline
    profile: Profile | None
    settings: Settings
    typed: bool
    delimiter: str | None
    folder: Path

    def run(self) -> Run:
        mlflow.set_tracking_uri(self.tracking_uri)
        return Run(mlflow.MlflowClient(), "", self.run_id)


def combine(first: Any, second: Any) -> Any:
    """A user's error travels as a value, which spares it Spark's traceback."""
    return next((each for each in (first, second) if isinstance(each, CalibmonError)), None) or add(
        first, second
    )


def score_partition(
    assignment: Assignment, blocks: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    try:
        with failures_explained():
            result: Any = _score(assignment, context.partitionId(), blocks)
    except CalibmonError as error:
        result = error
    yield pa.record_batch({"result": pa.array([pickle.dumps(result)], pa.binary())})


def _score(
    assignment: Assignment, partition: int, blocks: Iterator[pa.RecordBatch]
) -> dict[str, Any] | None:
    if (first := next(blocks, None)) is None:
        return None
    names = unique_names(first.schema.names)

    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        for block in itertools.chain([first], blocks):
            frame = (
                arrow_frame(block)
                .set_axis(names, axis=1)
                .set_axis(pd.RangeIndex(done + 1, done + 1 + len(block)))
            )
            done += len(frame)
            yield frame if assignment.typed else without_empty_rows(frame)

    baseline, settings, run = assignment.baseline, assignment.settings, assignment.run()
    scorer = _scorer(assignment, run)
    table = Table(
        f"partition {partition} of {assignment.name}",
        names,
        chunks,
        assignment.typed,
        assignment.delimiter,
        folder=assignment.folder,
    )
    input_schema = replace(scorer.input_schema, columns=baseline.columns)
    reader = BatchReader(
        table, input_schema, settings, scorer.saved, ("target",), may_be_empty=True
    )
    batches = iter(reader)
    if (batch := next(batches, None)) is None:
        return None
    job, part = (
        Job(settings.seed + partition, baseline.output_spec, assignment.profile),
        f"{partition:06d}.parquet",
    )
    with scratch() as folder:
        gathered = run_model(reader, itertools.chain([batch], batches), scorer, job, folder / part)
        run.upload(folder, PARTS)  # a task that Spark runs again writes the same file again
    return {
        "harvest": gathered,
        "parts": [part],
        "notes": reader.notes,
        "devices": [str(scorer.device)],
    }


def _scorer(assignment: Assignment, run: Run) -> Scorer:
    ref, settings = assignment.baseline.model, assignment.settings
    key = (ref, settings.scores, settings.device, settings.chunk_rows)
    if key not in _loaded:
        _loaded.clear()
        model = models.load_same(run.client, ref) if ref else None
        _loaded[key] = model, scorer_for(model, settings)
    return _loaded[key][1]


def over_part(assignment: Assignment, work: Callable[[Records], Any], part: str) -> Any:
    device = device_for_sums(resolve_device(assignment.settings.device))
    try:
        with failures_explained(), scratch() as folder:
            return work(
                Records(
                    assignment.run().download(f"{PARTS}/{part}", folder),
                    assignment.baseline.output_spec,
                    device,
                )
            )
    except CalibmonError as error:
        return error

"""The driver's side of a batch on Spark: it hands out the local code, and adds up what returns."""

import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlflow

from calibmon.credentials import without_credentials
from calibmon.errors import CalibmonError
from calibmon.inputs.sources import Source
from calibmon.inputs.table import Table
from calibmon.scoring.records import Records
from calibmon.stats.predictions import Predictions, Sum
from calibmon.workflows import executor
from calibmon.workflows.executor import PARTS, Assignment
from calibmon.workflows.monitor import Monitor
from calibmon.workflows.scored import ScoredRows
from calibmon.workflows.watch import Watched, watch_batch

_HEAD_ROWS = 2_000


@dataclass(frozen=True)
class _Identity:
    name: str
    digest: str


@dataclass(frozen=True, kw_only=True)
class _RecordsOnSpark(Records):
    context: Any
    assignment: Assignment
    parts: list[str]

    def total(self, part: Callable[[Predictions], Sum]) -> Sum:
        return self._over(self.parts, partial(_total, part))

    def head(self) -> Predictions:
        return self._head

    @cached_property
    def _head(self) -> Predictions:
        return self._over(self.parts[:1], _first_rows)

    def _over(self, parts: list[str], work: Callable[[Records], Any]) -> Any:
        each = partial(executor.over_part, self.assignment, work)
        return _gathered(self.context.parallelize(parts, len(parts)).map(each))


def _total(part: Callable[[Predictions], Sum], records: Records) -> Sum:
    return records.total(part)


def _first_rows(records: Records) -> Predictions:
    first = records.head().take(slice(_HEAD_ROWS))
    return replace(first, scores=first.scores.cpu().clone())


def _gathered(results: Any) -> Any:
    total = results.treeAggregate(None, executor.combine, executor.combine)
    if isinstance(total, CalibmonError):
        raise total
    return total


def spark_session(master: str) -> Any:
    try:
        from pyspark.sql import SparkSession
    except ImportError:
        raise CalibmonError(
            "`spark` needs PySpark. Install calibmon with the extra [spark]."
        ) from None
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    with _spark_failures(f"Spark could not be started on {master}"):
        return SparkSession.builder.master(master).appName("calibmon").getOrCreate()


def watch_path(monitor: Monitor, session: Any, path: str) -> Iterator[Watched]:
    """A local path is known by its bytes, as it is without Spark; a remote one by its rows."""
    name = without_credentials(path).rstrip("/").rpartition("/")[2]
    source = None if "://" in path else Source.of(path)
    layout = Table(name, [], lambda: iter(()), typed=".csv" not in name.lower())
    if source is not None and isinstance(source.data, Path):
        baseline_id = monitor.head().state.baselines[-1]
        expected = [column.name for column in monitor.baseline(baseline_id).columns]
        layout, path = source.open(expected, monitor.settings(baseline_id)), str(source.data)
        is_parquet = source.data.is_dir() or source.data.suffix.lower() in (".parquet", ".pq")
        if not is_parquet and not (layout.delimiter and layout.is_plain):
            raise CalibmonError(
                "On Spark, calibmon reads Parquet, and UTF-8 CSV with its header on the first "
                f"line. Watch {name} without `spark`."
            )
    with _spark_failures(f"Spark could not read {name}"):
        if layout.typed:
            frame = session.read.parquet(path)
        else:
            frame = session.read.csv(
                path,
                sep=layout.delimiter or ",",
                header=True,
                escape='"',
                mode="FAILFAST",
                enforceSchema=False,
            )
    yield watch_frame(monitor, frame, name, source.digest if source else None, layout)


def watch_frame(
    monitor: Monitor, frame: Any, name: str, digest: str | None = None, layout: Table | None = None
) -> Watched:
    def scoring(baseline_id: str, _: Path) -> ScoredRows:
        basis, settings = monitor.basis(baseline_id), monitor.settings(baseline_id)
        if settings.every is not None:
            raise CalibmonError(
                "`every` does not work on Spark. Watch each period's rows as a batch."
            )
        run = monitor.ledger.begin("rows", f"rows: {name}", source.digest)
        assignment = Assignment(
            mlflow.get_tracking_uri(), run.id, name, basis.baseline, basis.profile,
            replace(settings, webhook=None, reference=None),
            layout.typed if layout else True, layout.delimiter if layout else None,
            layout.folder.absolute() if layout else Path.cwd(),
        )  # fmt: skip
        try:
            scored = frame.mapInArrow(
                partial(executor.score_partition, assignment), "result binary"
            )
            total = _gathered(scored.rdd.map(_unpickled))
            if total is None:
                raise CalibmonError(f"{name} has no rows. Give at least one.")
        except BaseException:
            monitor.ledger.discard(run.id)
            raise
        run.finish()
        records = _RecordsOnSpark(
            Path(PARTS),
            basis.baseline.output_spec,
            run_id=run.id,
            context=frame.sparkSession.sparkContext,
            assignment=assignment,
            parts=sorted(total["parts"]),
        )
        return ScoredRows(
            source,
            records,
            total["harvest"],
            sorted(set(total["notes"])),
            f"{total['devices'][0]} on Spark",
        )

    with _spark_failures(f"Spark failed on {name}"):
        source = _Identity(name, digest or _digest(frame))
        return watch_batch(monitor, source, scoring)


def _unpickled(row: Any) -> Any:
    return pickle.loads(row.result)  # from this job's own executors, as in any PySpark job


def _digest(frame: Any) -> str:
    """A sum of row hashes, since a DataFrame's rows have no order."""
    from pyspark.sql import functions

    row = functions.xxhash64(functions.to_json(functions.struct("*"))).cast("decimal(38,0)")
    (totals,) = frame.select(functions.sum(row), functions.count("*")).collect()
    return hashlib.sha256(repr((frame.columns, *totals)).encode()).hexdigest()


@contextmanager
def _spark_failures(what: str) -> Iterator[None]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        # A Java stack trace names its root cause last.
        causes = re.findall(r"(?m)^(?:Caused by: )?[\w.]*(?:Exception|Error): (.*)", str(error))
        raise CalibmonError(
            f"{what}: {(causes or [str(error)])[-1][:400]}. Spark's log has the rest."
        ) from None

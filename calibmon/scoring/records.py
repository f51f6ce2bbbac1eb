"""What is kept of each row: its id, scores and label, never its features. It lives in Parquet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import torch

from calibmon.inputs.batches import SLICE_PREFIX
from calibmon.scoring.output_spec import OutputSpec
from calibmon.serving.versions import FORMAT_VERSION, check_version
from calibmon.stats.arrays import Array, to_tensor
from calibmon.stats.classes import Locate, encode_labels, factorize
from calibmon.stats.corrected import corrected
from calibmon.stats.grouping import as_groups
from calibmon.stats.predictions import Predictions, ScoreSpec, Sum, add_up
from calibmon.stats.validation import check_scores

_VERSION_KEY = b"calibmon_format_version"
_CHUNK_VALUES = 2**22
_CHUNK_ROWS = 2**18


def record_table(facts: pd.DataFrame, scores: Array) -> pa.Table:
    table = pa.Table.from_pandas(facts, preserve_index=False).replace_schema_metadata()
    if "label" not in facts:
        table = table.append_column("label", pa.nulls(len(facts), pa.large_string()))
    return table.append_column("scores", score_column(scores))


def score_column(scores: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(scores.ravel(), scores.shape[1])


def with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    rest = table.drop_columns([name]) if name in table.column_names else table
    return rest.append_column(name, pa.array(values))


def scores_in(table: pa.Table) -> Array:
    return table["scores"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                schema = table.schema.with_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
                repeated = [
                    n for n in table.column_names if n == "label" or n.startswith(SLICE_PREFIX)
                ]
                writer = stack.enter_context(
                    pa.parquet.ParquetWriter(path, schema, use_dictionary=repeated)
                )
            writer.write_table(table.select(writer.schema.names).cast(writer.schema))


def read_tables(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """In chunks of bounded size. `path` is a file, or a folder of them."""
    for part in sorted(path.glob("*.parquet")) if path.is_dir() else [path]:
        with pa.parquet.ParquetFile(part, buffer_size=2**16, pre_buffer=False) as file:
            schema = file.schema_arrow
            check_version(part.name, int(schema.metadata[_VERSION_KEY]))
            width = schema.field("scores").type.list_size if "scores" in schema.names else 1
            for batch in file.iter_batches(
                min(_CHUNK_ROWS, _CHUNK_VALUES // width), columns=columns, use_threads=False
            ):
                yield pa.Table.from_batches([batch])


def locator(table: pa.Table, where: str) -> Locate:
    """`where` has a place for the row's number in its source."""
    return lambda position: where.replace("{}", str(table["row"][position]), 1)


def uncorrected_predictions(
    table: pa.Table, output_spec: OutputSpec, device: torch.device, where: str = "row {}"
) -> Predictions:
    def optional(name: str) -> Array | None:
        return table[name].to_numpy() if name in table.column_names else None

    labels = encode_labels(
        *factorize(table["label"].to_pandas()),
        output_spec.score_spec.classes,
        allow_unknown=output_spec.unknown_labels == "wrong",
        locate=locator(table, where),
    )
    sliced = [name for name in table.column_names if name.startswith(SLICE_PREFIX)]
    return Predictions(
        to_tensor(scores_in(table)).to(device),
        output_spec.score_spec,
        labels,
        optional("weight"),
        optional("cluster"),
        {name.removeprefix(SLICE_PREFIX): as_groups(table[name].to_pandas()) for name in sliced},
        optional("novelty"),
    )


def check_records(path: Path, output_spec: OutputSpec, where: str) -> None:
    for table in read_tables(path):
        scores = uncorrected_predictions(table, output_spec, torch.device("cpu"), where).scores
        check_scores(scores, output_spec.score_spec.output, locator(table, where))


def id_range(ids: Any) -> list[str]:
    """The first and last id, shorter ones first, which lets late labels pass most batches by."""
    ids = pa.array(ids, pa.large_string()).drop_null()
    lengths = pc.utf8_length(ids)
    ends = (pick(ids.filter(pc.equal(lengths, pick(lengths)))) for pick in (pc.min, pc.max))
    return [end.as_py() for end in ends] if len(ids) else []


@dataclass(frozen=True)
class Records:
    """A row source that reads a chunk at a time, so that memory stays flat."""

    path: Path
    output_spec: OutputSpec
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    where: str = "row {}"
    run_id: str | None = None  # of the run that holds `path`, if it is not on this machine

    @property
    def score_spec(self) -> ScoreSpec:
        return self.output_spec.served_spec

    def total(self, part: Callable[[Predictions], Sum]) -> Sum:
        first, is_all = self._start
        return part(first) if is_all else add_up(map(part, self._chunks()))

    def head(self) -> Predictions:
        return self._start[0]

    @cached_property
    def _start(self) -> tuple[Predictions, bool]:
        """The first chunk, and whether it is the only one."""
        chunks = self._chunks()
        return next(chunks), next(chunks, None) is None

    def _chunks(self) -> Iterator[Predictions]:
        for table in read_tables(self.path):
            predictions = uncorrected_predictions(table, self.output_spec, self.device, self.where)
            yield corrected(predictions, self.output_spec.correction)

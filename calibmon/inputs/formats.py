"""Parquet, JSON Lines, workbooks, NumPy archives and frames in memory."""

import io
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from calibmon.errors import CalibmonError, listing, nearest
from calibmon.inputs.delimited import encoding_of, open_bytes
from calibmon.inputs.table import (
    ARROW_TEXT,
    CHUNK_VALUES,
    HEADER_SEARCH_ROWS,
    TEXT,
    Name,
    Table,
    chunk_rows,
    find_header,
    header_score,
    name_key,
    unique_names,
    without_empty_rows,
)
from calibmon.limits import MAX_LINE_BYTES
from calibmon.stats.arrays import Array

_EXACT_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def tensor_column(array: Array) -> Array:
    """A column whose cells are the rows of `array`."""
    return array if array.ndim == 1 else np.fromiter(array, dtype=object, count=len(array))


def values_per_row(frame: pd.DataFrame) -> int:
    """Roughly: a tensor counts its elements, and text a value per eight characters."""
    cells = frame.iloc[0].tolist() if len(frame) else []
    return sum(len(cell) // 8 + 1 if isinstance(cell, str) else np.size(cell) for cell in cells)


def open_frame(frame: pd.DataFrame, name: str) -> Table:
    step = chunk_rows(values_per_row(frame))
    names: list[Name] = [c if isinstance(c, str | int) else str(c) for c in frame.columns.tolist()]

    def chunks() -> Iterator[pd.DataFrame]:
        numbered = frame.reset_index(drop=True).set_axis(names, axis=1)
        return (numbered.iloc[start : start + step] for start in range(0, len(frame), step))

    return Table(name, names, chunks, rows=len(frame), counts_from_zero=True)


def open_npz(path: Path) -> Table:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise CalibmonError(
            f"The arrays in {path.name} differ in length: {lengths}. Give each one entry per row."
        )
    frame = pd.DataFrame({name: tensor_column(array) for name, array in arrays.items()})
    return replace(open_frame(frame, path.name), folder=path.parent)


def open_image_folder(folder: Path, images: list[Path], target: str | None) -> Table:
    """Make a row of each image. The subfolder that holds it is its label."""
    paths = [image.relative_to(folder) for image in images]
    frame = pd.DataFrame({"image": [path.as_posix() for path in paths]}, dtype=TEXT)
    if target is not None:
        frame[target] = pd.array([own.parts[0] if own.parent.name else None for own in paths], TEXT)
    return replace(open_frame(frame, folder.name), folder=folder)


def open_parquet(path: Path) -> Table:
    dataset = pa.dataset.dataset(path, format="parquet", partitioning="hive")
    names = [name for name in dataset.schema.names if not name.startswith("__index_level_")]

    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        for fragment in dataset.get_fragments():
            partition = pa.dataset.get_partition_keys(fragment.partition_expression)
            file = pa.parquet.ParquetFile(fragment.path, buffer_size=2**16, pre_buffer=False)
            values = sum(
                file.metadata.row_group(0).column(column).num_values
                for column in range(file.metadata.num_columns if file.num_row_groups else 0)
            )
            width = math.ceil(values / max(file.metadata.row_group(0).num_rows, 1)) if values else 1
            for block in file.iter_batches(chunk_rows(width), use_threads=False):
                frame = arrow_frame(block).assign(**partition).reindex(columns=names)
                yield frame.set_axis(pd.RangeIndex(done + 1, done + 1 + len(frame)))
                done += len(frame)

    folder = path if path.is_dir() else path.parent
    return Table(path.name, names, chunks, folder=folder, rows=dataset.count_rows())


def arrow_frame(block: pa.RecordBatch) -> pd.DataFrame:
    frame = block.to_pandas(ignore_metadata=True, date_as_object=False, types_mapper=ARROW_TEXT.get)
    for name, column in zip(block.schema.names, block.columns, strict=True):
        if column.null_count and column.type in _EXACT_INTEGERS:  # a float would round long ids
            frame[name] = column.to_pandas(types_mapper=_EXACT_INTEGERS.get)
    return frame


def open_json_lines(path: Path, expected: Sequence[Name], encoding: str | None) -> Table:
    encoding = encoding_of(path, encoding)

    def chunks() -> Iterator[pd.DataFrame]:
        with io.TextIOWrapper(open_bytes(path), encoding) as text:
            lines = enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), start=1)
            records: dict[int, Any] = {}
            size = 0
            for number, line in lines:
                if line.strip():
                    records[number], size = _json_record(line, number, path.name), size + len(line)
                if size > 4 * CHUNK_VALUES:
                    yield pd.DataFrame(list(records.values()), index=list(records), dtype=object)
                    records, size = {}, 0
            yield pd.DataFrame(list(records.values()), index=list(records), dtype=object)

    # Writers leave out keys whose value is missing, so an expected one may first appear late.
    wanted = {name_key(name) for name in expected}
    names: dict[Name, None] = {}
    for chunk in chunks():
        names |= dict.fromkeys(chunk.columns)
        if header_score(names, wanted) == len(wanted):
            break
    columns = list(names)
    return Table(
        path.name,
        columns,
        lambda: (c.reindex(columns=columns) for c in chunks()),
        folder=path.parent,
    )


def _json_record(line: str, number: int, name: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        record = (
            error.msg if len(line) < MAX_LINE_BYTES else f"over {MAX_LINE_BYTES >> 20} MiB long"
        )
    if not isinstance(record, dict):
        cause = f" ({record})" if isinstance(record, str) else ""
        raise CalibmonError(
            f"Line {number} of {name} is not a JSON object{cause}. Write one object a line."
        )
    return record


def open_workbook(path: Path, expected: Sequence[Name], sheet: str | None) -> Table:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_path(path)
    if sheet is not None and sheet not in book.sheet_names:
        raise CalibmonError(
            f"{path.name} has no sheet {sheet!r}; it has {listing(book.sheet_names)}."
            + nearest(sheet, book.sheet_names)
        )
    keys = {name_key(name) for name in expected}
    candidates = {}
    for name in [sheet] if sheet else book.sheet_names:
        if rows := book.get_sheet_by_name(name).to_python(skip_empty_area=False):
            at = find_header(rows[:HEADER_SEARCH_ROWS], expected)
            candidates[name] = (header_score(rows[at], keys), at, rows)
    if not candidates:
        raise CalibmonError(
            f"{path.name} is empty. Give a sheet with a header and at least one row."
        )
    best = max(score for score, _, _ in candidates.values())
    fitting = [name for name, (score, _, _) in candidates.items() if score == best]
    if len(fitting) > 1:
        raise CalibmonError(
            f"The sheets {listing(fitting)} of {path.name} fit equally. Set `sheet`."
        )
    _, at, rows = candidates[fitting[0]]
    names = unique_names(int(c) if isinstance(c, float) and c.is_integer() else c for c in rows[at])

    def chunks() -> Iterator[pd.DataFrame]:
        numbered = enumerate(rows[at + 1 :], start=at + 2)
        while part := dict(itertools.islice(numbered, chunk_rows(len(names)))):
            yield without_empty_rows(pd.DataFrame(list(part.values()), list(part), names, object))

    return Table(path.name, names, chunks, typed=False, folder=path.parent, rows=len(rows) - at - 1)

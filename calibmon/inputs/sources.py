"""A file, folder or frame: what it is, what it holds, and a digest of all of it."""

import copy
import hashlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from calibmon.credentials import without_credentials
from calibmon.errors import CalibmonError, listing, nearest
from calibmon.inputs import formats
from calibmon.inputs.delimited import open_delimited
from calibmon.inputs.table import TEXT, Name, Table
from calibmon.settings import Settings

_DELIMITED = {".csv", ".tsv", ".txt", ".tab"}
_JSON_LINES = {".jsonl", ".ndjson"}
_PARQUET = {".parquet", ".pq"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_IMAGES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
TEXT_ENDINGS = _DELIMITED | _JSON_LINES
_ENDINGS = TEXT_ENDINGS | _PARQUET | _WORKBOOKS | {".npz"}
_DAMAGE = (pa.ArrowException, CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError)


Fingerprint = tuple[tuple[int, int], ...]


def fingerprint(path: Path) -> Fingerprint:
    """Sizes and times, which change whenever the content does."""
    files = sorted(_data_files(path, "**/*")) if path.is_dir() else [path]
    return tuple((status.st_size, status.st_mtime_ns) for status in map(Path.stat, files))


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...


class Readable(Named, Protocol):
    def open(self, expected: Sequence[Name], settings: Settings) -> Table: ...


@dataclass(frozen=True)
class Source:
    data: Path | pd.DataFrame
    name: str
    _found_as: Fingerprint = ()

    @classmethod
    def of(cls, data: Any, name: str = "the data") -> "Source":
        if isinstance(data, pd.DataFrame):
            return cls(data, name)
        if isinstance(data, np.ndarray):
            return cls(pd.DataFrame({"features": formats.tensor_column(data)}), name)
        if not isinstance(data, str | Path):
            raise CalibmonError(
                f"Give {name} as a DataFrame or a path, not as {type(data).__name__}."
            )
        path = _local_path(data)
        if not path.exists():
            beside = [each.name for each in path.parent.glob("*")]
            raise CalibmonError(f"There is no file {str(data)!r}.{nearest(path.name, beside)}")
        return cls(
            path.absolute(), path.resolve().name if path.is_dir() else path.name, fingerprint(path)
        )

    def named(self, name: str) -> "Source":
        source = copy.copy(self)  # It keeps the digest, if that has been worked out.
        object.__setattr__(source, "name", str(name))
        return source

    @cached_property
    def digest(self) -> str:
        """Return SHA-256 over every byte, whatever the name."""
        if isinstance(self.data, pd.DataFrame):
            return frame_digest(self.data)
        files = _data_files(self.data, "**/*") if self.data.is_dir() else [self.data]
        digests = []
        with self._reading():
            for path in files:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                # A partition's values are in its folder's name; part files' names mean nothing.
                digests.append(
                    f"{path.parent.relative_to(self.data)}:{digest}"
                    if path != self.data
                    else digest
                )
        return (
            hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
            if self.data.is_dir()
            else digests[0]
        )

    def open(self, expected: Sequence[Name], settings: Settings) -> Table:
        """`expected` are the columns by which to recognise the header."""
        with self._reading():
            table = self._open(expected, settings)

        def chunks() -> Iterator[pd.DataFrame]:
            with self._reading():
                yield from table.chunks()
                if isinstance(self.data, Path) and fingerprint(self.data) != self._found_as:
                    raise CalibmonError(
                        f"{self.name} changed while it was read. Try again once it is complete."
                    )

        return replace(table, name=self.name, chunks=chunks)

    def _open(self, expected: Sequence[Name], settings: Settings) -> Table:
        if isinstance(self.data, pd.DataFrame):
            return formats.open_frame(self.data, self.name)
        path, ending = self.data, _ending(self.data)
        if path.is_dir() and _is_image_folder(path):
            images = [file for file in _data_files(path, "**/*") if _ending(file) in _IMAGES]
            return formats.open_image_folder(path, sorted(images), settings.target)
        if path.is_dir() and not any(
            _ending(file) in _PARQUET for file in _data_files(path, "**/*")
        ):
            raise CalibmonError(
                f"The folder {self.name} is neither Parquet nor images. Name one file."
            )
        if path.is_dir() or ending in _PARQUET:
            return formats.open_parquet(path)
        if ending in _JSON_LINES:
            return formats.open_json_lines(path, expected, settings.encoding)
        if ending in _WORKBOOKS:
            return formats.open_workbook(path, expected, settings.sheet)
        if ending == ".npz":
            try:
                return formats.open_npz(path)
            except ValueError as error:
                raise CalibmonError(
                    f"{self.name} cannot be read ({error}). Save plain arrays with numpy.savez, "
                    "and text with dtype=str."
                ) from None
        if ending in _DELIMITED or not ending:
            return open_delimited(path, expected, settings.encoding)
        raise CalibmonError(
            f"calibmon does not read {ending} files. Save {self.name} as one of "
            f"{', '.join(sorted(_ENDINGS))}."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise CalibmonError(
                f"{self.name} cannot be decoded ({error}). Set `encoding`."
            ) from None
        except _DAMAGE as error:
            raise CalibmonError(
                f"{self.name} cannot be read: {error}. Check that it is complete, readable, and "
                "what its ending says."
            ) from None


def frame_digest(frame: pd.DataFrame) -> str:
    digest = hashlib.sha256(repr(frame.columns.tolist()).encode())
    for _, column in frame.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            digest.update(np.ascontiguousarray(column).data)
        elif len(column) and isinstance(column.iloc[0], np.ndarray | list):
            for cell in column:
                digest.update(np.asarray(cell).tobytes())
        else:
            digest.update(
                pd.util.hash_pandas_object(column.astype(TEXT), index=False).to_numpy().data
            )
    return digest.hexdigest()


def is_remote(data: Any) -> bool:
    return isinstance(data, str) and "://" in data and not data.startswith("file://")


def _local_path(data: str | Path) -> Path:
    if is_remote(data):
        raise CalibmonError(
            f"{without_credentials(str(data))} is not on this machine. Copy it here, or read it "
            "with `spark`."
        )
    is_uri = isinstance(data, str) and data.startswith("file://")
    return Path(url2pathname(urlsplit(str(data)).path) if is_uri else data).expanduser()


def batches_at(data: Any) -> tuple[list[Any], list[Path]]:
    """Return the batches in a frame, a path or a URI, and what a folder holds besides."""
    if is_remote(data) or not isinstance(data, str | Path):
        return [data], []
    path = _local_path(data)
    return list(batches_in(path)), skipped_in(path)


def skipping(paths: Sequence[Path]) -> str:
    names = listing(path.name + "/" * path.is_dir() for path in paths)
    return (
        f"Skipped {names}. Of a folder, calibmon reads Parquet folders and the files that end in "
        f"{', '.join(sorted(_ENDINGS))}, gzipped or not; name any other folder as a batch."
    )


def naming(data: Any, error: CalibmonError) -> CalibmonError:
    """Return an error that says which file it is about."""
    name = Path(without_credentials(str(data))).name if isinstance(data, str | Path) else ""
    return error if name in str(error) else type(error)(f"{name}: {error}")


def batches_in(path: Path) -> list[Path]:
    """Return the path or, for a folder of batches, its files and Parquet folders in name order."""
    return [path] if _is_one_batch(path) else list(filter(_is_batch, _entries(path)))


def skipped_in(path: Path) -> list[Path]:
    """Return what a folder of batches holds besides them."""
    return [] if _is_one_batch(path) else [each for each in _entries(path) if not _is_batch(each)]


def _is_one_batch(path: Path) -> bool:
    return not path.is_dir() or _is_parquet_dataset(path) or _is_image_folder(path)


def _is_batch(entry: Path) -> bool:
    return _is_parquet_dataset(entry) if entry.is_dir() else _ending(entry) in _ENDINGS


def _entries(folder: Path) -> list[Path]:
    return sorted((e for e in folder.iterdir() if not _is_hidden(e.name)), key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    """day2 comes before day10."""
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _is_parquet_dataset(folder: Path) -> bool:
    """One table in many files, as Spark and Arrow write it, rather than a batch in each file."""
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    is_part = (name.startswith(("part-", "part.", "_")) or "=" in name for name in names)
    marked = _ending(folder) in _PARQUET or "_SUCCESS" in names or all(is_part)
    return marked and any(_ending(file) in _PARQUET for file in _data_files(folder, "**/*"))


def _is_image_folder(folder: Path) -> bool:
    """Images beside a table are that table's, and no batch of their own."""
    if any(_is_batch(entry) and _ending(entry) != ".txt" for entry in _entries(folder)):
        return False
    endings = set(map(_ending, _data_files(folder, "*") + _data_files(folder, "*/*")))
    return bool(endings & _IMAGES) and not endings & _PARQUET


def _data_files(folder: Path, pattern: str) -> list[Path]:
    files = (path for path in folder.glob(pattern) if path.is_file())
    return [f for f in files if not any(map(_is_hidden, f.relative_to(folder).parts))]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix

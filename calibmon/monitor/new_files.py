"""The files that an event adds, gathered in a folder until the event is committed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibmon.scratch import scratch
from calibmon.state.batch import FileRef
from calibmon.stats.arrays import Array
from calibmon.store import formats
from calibmon.store.files import MonitorFiles


@dataclass(frozen=True)
class NewFiles:
    """Gives each new file the name by which `stored` reads it, now and after the commit."""

    stored: MonitorFiles
    run_id: str
    folder: Path

    def place(self, path: str) -> tuple[FileRef, Path]:
        """Return a file's name, and where the caller is to write it."""
        (local := self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        return FileRef(self.run_id, path), local

    def add(self, path: str, value: Any) -> FileRef:
        file, local = self.place(path)
        local.write_bytes(formats.encode(value, path))
        self.stored.remember(file, value)
        return file

    def add_copy(self, path: str, original: Path) -> FileRef:
        file, local = self.place(path)
        shutil.copyfile(original, local)
        return file

    def add_array(self, path: str, array: Array) -> FileRef:
        file, local = self.place(path)
        np.save(local, array, allow_pickle=False)
        return file


@contextmanager
def new_files(stored: MonitorFiles, run_id: str) -> Iterator[NewFiles]:
    with scratch() as folder, stored.drafting(run_id, folder):
        yield NewFiles(stored, run_id, folder)

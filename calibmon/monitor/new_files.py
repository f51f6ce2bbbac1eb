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
    run_id: str  # of the event
    folder: Path  # with a folder for each run that gains files

    def own(self, path: str) -> FileRef:
        """Name a file in the event's run."""
        return FileRef(self.run_id, path)

    def shared(self, name: str) -> FileRef:
        """Name a file that later events need. The monitor's run outlives any that users delete."""
        return FileRef(self.stored.root_id, f"{formats.CATALOGUE}/{self.run_id}/{name}")

    def path(self, file: FileRef) -> Path:
        """Return where a new file is to be written."""
        (path := self.folder / file.run_id / file.path).parent.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, file: FileRef, value: Any) -> FileRef:
        self.path(file).write_bytes(formats.encode(value, file.path))
        self.stored.remember(file, value)
        return file

    def add_copy(self, file: FileRef, original: Path) -> FileRef:
        shutil.copyfile(original, self.path(file))
        return file

    def add_array(self, file: FileRef, array: Array) -> FileRef:
        np.save(self.path(file), array, allow_pickle=False)
        return file


@contextmanager
def new_files(stored: MonitorFiles, run_id: str) -> Iterator[NewFiles]:
    with scratch() as folder, stored.drafting(folder):
        yield NewFiles(stored, run_id, folder)

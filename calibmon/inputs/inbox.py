"""Which files of a watched folder are new and completely written."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from calibmon.inputs.sources import TEXT_ENDINGS, Fingerprint, batches_in, fingerprint, skipped_in

_UNFINISHED_LINE_PATIENCE = 6


class Inbox:
    def __init__(self, paths: list[Path], settle_seconds: float) -> None:
        self._paths, self._settle_seconds = paths, settle_seconds
        self._changing: dict[Path, tuple[Fingerprint, float]] = {}
        self._taken: dict[Path, Fingerprint] = {}
        self._skipped: set[Path] = set()

    def newly_skipped(self) -> list[Path]:
        """Return what has appeared that is no batch, and has stopped changing."""
        present = [path for given in self._paths if given.exists() for path in skipped_in(given)]
        settled = set()
        for path in present:
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime >= self._settle_seconds:
                    settled.add(path)
        new, self._skipped = settled - self._skipped, (self._skipped | settled) & set(present)
        return sorted(new)

    def ready(self) -> Iterator[Path]:
        """Give the files that have not changed for a while and that no process here is writing."""
        present = [path for given in self._paths if given.exists() for path in batches_in(given)]
        self._taken = {path: self._taken[path] for path in present if path in self._taken}
        self._changing = {path: self._changing[path] for path in present if path in self._changing}
        for path in present:
            with suppress(FileNotFoundError):
                if self._has_settled(path):
                    yield path

    def done(self, path: Path) -> None:
        """It is offered again only if it changes."""
        self._taken[path] = self._changing.pop(path)[0]

    def _has_settled(self, path: Path) -> bool:
        state = fingerprint(path)
        if self._taken.get(path) == state:
            return False
        if path not in self._changing or self._changing[path][0] != state:
            self._changing[path] = state, time.monotonic()
        patience = _UNFINISHED_LINE_PATIENCE if _ends_mid_line(path) else 1
        waited = time.monotonic() - self._changing[path][1]
        return waited >= patience * self._settle_seconds and not _is_being_written(path)


def _ends_mid_line(path: Path) -> bool:
    if path.suffix.lower() not in TEXT_ENDINGS or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2, 0))
        return b"\n" not in file.read()


def _is_being_written(path: Path) -> bool:
    if path.is_dir():
        return (path / "_temporary").exists()  # Spark's, until its job commits
    if sys.platform != "linux":
        return False
    import fcntl

    # Linux refuses a read lease on a file that is open for writing. It also refuses one on
    # another user's file, with another error, and then only the wait protects the file.
    try:
        with path.open("rb") as file:
            # The default signal for a broken lease would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

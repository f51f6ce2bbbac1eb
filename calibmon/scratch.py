"""Folders for files that are on their way to or from the store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="calibmon-") as folder:
        yield Path(folder)

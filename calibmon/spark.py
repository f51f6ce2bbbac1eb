"""Watching a Spark DataFrame. It needs the extra `calibmon[spark]`, on the executors too."""

from typing import Any

from calibmon.monitor.api import Monitor
from calibmon.results import BatchResult


def watch(frame: Any, monitor: str, batch: str = "Spark DataFrame", **settings: Any) -> BatchResult:
    """Score every row of `frame` on the executors, and add the new ones to the monitor."""
    (result,) = Monitor(monitor, **settings).watch(frame, batch)
    return result

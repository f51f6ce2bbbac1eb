"""Watching a Spark DataFrame. It needs the extra `calibmon[spark]`, on the executors too."""

from typing import Any

from calibmon.store.failures import failures_explained
from calibmon.store.formats import Result
from calibmon.workflows.monitor import Monitor
from calibmon.workflows.on_spark import watch_frame


def watch(frame: Any, monitor: str, batch: str = "Spark DataFrame", **settings: Any) -> Result:
    """Score every row of `frame` on the executors, and add it to the monitor as one batch.

    The result has `batch`, `run_id`, `status`, `metrics`, `undefined` and `alarms`.
    """
    with failures_explained():
        return watch_frame(Monitor.open(settings | {"monitor": monitor}), frame, batch).result

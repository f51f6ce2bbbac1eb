"""The loop of `calibmon watch` over files and folders."""

import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from calibmon.cli.console import (
    ALARM,
    BAD_INPUT,
    OK,
    TEMPORARY,
    Console,
    report_error,
    report_fault,
)
from calibmon.errors import CalibmonError, TrackingUnavailable
from calibmon.inputs.sources import Source, batches_in
from calibmon.reports.document import printable
from calibmon.store.failures import failures_explained
from calibmon.workflows.inbox import Inbox
from calibmon.workflows.look import OneLook
from calibmon.workflows.monitor import Monitor
from calibmon.workflows.on_spark import spark_session, watch_path
from calibmon.workflows.watch import Watched, watch

Watch = Callable[[str], Iterator[Watched]]  # from a batch's path or URI

_POLL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60


def watcher(given: dict[str, Any], loads_model: bool) -> Watch:
    if "monitor" not in given and given.keys() & {"model", "scores"}:
        look = OneLook(given)
        return lambda path: look.watch(Source.of(path))
    monitor = Monitor.open(given)
    settings = monitor.settings(baseline := monitor.head().state.baselines[-1])
    if settings.spark is not None:
        return partial(watch_path, monitor, spark_session(settings.spark))
    if loads_model:
        monitor.model(baseline)  # a model that cannot be loaded is not one file's fault
    return lambda path: watch(monitor, Source.of(path))


def catch_up(step: Watch, paths: list[str], console: Console) -> int:
    """A bad file is reported and the rest are still watched."""
    files = [
        str(file)
        for path in paths
        for file in ([path] if "://" in path else batches_in(Path(path)))
    ]
    if not files:
        raise CalibmonError(
            f"There are no batches in {', '.join(paths)}. Add --follow to wait for some."
        )
    failed = new_alarm = last_alarm = False
    for file in files:
        try:
            with failures_explained():
                for watched in step(file):
                    _show(watched, file, console, in_full=len(files) == 1)
                    last_alarm = bool(watched.result.alarms) and not watched.is_outdated
                    new_alarm |= last_alarm and watched.is_new
        except TrackingUnavailable:
            raise
        except CalibmonError as error:
            failed = bool(report_error(_naming(file, error)))
    # An alarm that cleared long ago must not fail every later pass over the same folder.
    return BAD_INPUT if failed else ALARM if new_alarm or last_alarm else OK


def follow(
    step: Watch,
    paths: list[str],
    settle_seconds: float,
    heartbeat: Path | None,
    console: Console,
    stop: threading.Event,
) -> int:
    inbox, pause = Inbox(list(map(Path, paths)), settle_seconds), _POLL_SECONDS
    beat = heartbeat.touch if heartbeat else lambda: None
    console.show(f"Following {', '.join(paths)}. Stop with Ctrl-C.")
    while not stop.is_set():
        for file in inbox.ready():
            if _take(step, str(file), console, stop) == TEMPORARY:
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                break
            inbox.done(file)
            pause = _POLL_SECONDS
            beat()
            if stop.is_set():
                break
        if pause == _POLL_SECONDS:
            beat()
        stop.wait(pause)
    return OK


def stop_on_signal() -> threading.Event:
    """The first signal lets the batch in hand finish; a second ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _: Any) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # `set` takes a lock that this thread may hold

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop


def _take(step: Watch, file: str, console: Console, stop: threading.Event) -> int:
    try:
        with failures_explained():
            for watched in step(file):
                _show(watched, file, console, in_full=False)
                if stop.is_set():
                    break
    except CalibmonError as error:
        return report_error(_naming(file, error))
    except Exception:  # one file must not end a watcher that others rely on
        return report_fault()
    return OK


def _naming(file: str, error: CalibmonError) -> CalibmonError:
    name = Path(file).name
    return error if name in str(error) else type(error)(f"{name}: {error}")


def _show(watched: Watched, file: str, console: Console, in_full: bool) -> None:
    if not watched.is_new:
        text = f"{Path(file).name}: already watched, as {watched.result.batch}; nothing is added."
        if watched.is_outdated:
            text += " That was against an earlier reference: add --again for this one."
        console.show(printable(text))
    if watched.is_new or in_full or console.as_json:
        console.show_result(watched.result)

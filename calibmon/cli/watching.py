"""The loop of `calibmon watch` over files and folders."""

import signal
import threading
from collections.abc import Callable, Iterator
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
from calibmon.store.tracking import failures_explained
from calibmon.workflows.inbox import Inbox
from calibmon.workflows.watch import Watched

Watch = Callable[[Source], Iterator[Watched]]

_POLL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60


def catch_up(watch: Watch, paths: list[Path], console: Console) -> int:
    """A bad file is reported and the rest are still watched."""
    files = [file for path in paths for file in batches_in(path)]
    if not files:
        raise CalibmonError(
            f"There are no batches in {', '.join(map(str, paths))}. Add --follow to wait for some."
        )
    failed = new_alarm = last_alarm = False
    for file in files:
        try:
            with failures_explained():
                for watched in watch(Source.of(file)):
                    _show(watched, file, console, in_full=len(files) == 1)
                    last_alarm = bool(watched.result.alarms)
                    new_alarm |= last_alarm and watched.is_new
        except TrackingUnavailable:
            raise
        except CalibmonError as error:
            failed = bool(report_error(error))
    # An alarm that cleared long ago must not fail every later pass over the same folder.
    return BAD_INPUT if failed else ALARM if new_alarm or last_alarm else OK


def follow(
    watch: Watch, paths: list[Path], settle_seconds: float, console: Console, stop: threading.Event
) -> int:
    inbox, pause = Inbox(paths, settle_seconds), _POLL_SECONDS
    console.show(f"Following {', '.join(map(str, paths))}. Stop with Ctrl-C.")
    while not stop.is_set():
        for file in inbox.ready():
            if _take(watch, file, console, stop) == TEMPORARY:
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                break
            inbox.done(file)
            pause = _POLL_SECONDS
            if stop.is_set():
                break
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


def _take(watch: Watch, file: Path, console: Console, stop: threading.Event) -> int:
    try:
        with failures_explained():
            for watched in watch(Source.of(file)):
                _show(watched, file, console, in_full=False)
                if stop.is_set():
                    break
    except CalibmonError as error:
        return report_error(error)
    except Exception:  # one file must not end a watcher that others rely on
        return report_fault()
    return OK


def _show(watched: Watched, file: Path, console: Console, in_full: bool) -> None:
    if not watched.is_new:
        console.show(
            printable(f"{file.name}: already watched, as {watched.result.batch}; nothing is added.")
        )
    if watched.is_new or in_full or console.as_json:
        console.show_result(watched.result)

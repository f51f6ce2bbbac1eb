"""What a long history costs: each figure at 30 batches and at 2,000, on one SQLite store."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
from scipy.special import expit

import calibmon
from benchmarks.tables import print_header, print_row, seconds
from calibmon.cli.main import cli
from calibmon.monitor.dashboard import Dashboard

ROWS, SHORT, HELD_BACK = 1_000, 30, 5


def batch(number: int, rows: int = ROWS) -> pd.DataFrame:
    """Ids are random, so that no range of them points at a batch."""
    random = np.random.default_rng(number)
    log_odds = random.normal(-1, 1.5, rows)
    return pd.DataFrame(
        {
            "id": [f"{key:016x}" for key in random.integers(2**63, size=rows)],
            "p": expit(log_odds),
            "x": log_odds.round(2),
            "y": (random.random(rows) < expit(log_odds)).astype(int),
        }
    )


def timed(work: Callable[[], Any]) -> tuple[float, int]:
    """Return the seconds that `work` takes, and the bytes of artifacts that it adds."""

    def stored() -> int:
        return sum(file.stat().st_size for file in Path("mlruns").rglob("*") if file.is_file())

    before, start = stored(), time.perf_counter()
    work()
    return time.perf_counter() - start, stored() - before


def command(*arguments: str) -> None:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        cli(arguments)


def add(monitor: calibmon.Monitor, numbers: range) -> None:
    """The earliest batches come without labels, and all others with them."""
    paths = []
    for number in numbers:
        rows = batch(number)
        paths.append(path := f"inbox/{number:05d}.csv")
        (rows.drop(columns="y") if number <= 2 * HELD_BACK else rows).to_csv(path, index=False)
    for result in monitor.watch_each(paths, plots="none"):
        assert result.new


def figures(first_early: int, spare: int) -> dict[str, tuple[float, int]]:
    """Each call opens the monitor anew, as a command does."""

    def median(work: Callable[[int], Any]) -> tuple[float, int]:
        runs = [timed(lambda turn=turn: work(turn)) for turn in range(HELD_BACK)]
        return tuple(map(statistics.median, zip(*runs, strict=True)))

    def opened() -> calibmon.Monitor:
        return calibmon.Monitor("long")

    return {
        "`history()`": median(lambda _: opened().history()),
        "200 labels for an early batch": median(
            lambda turn: opened().labels(batch(first_early + turn)[:200])
        ),
        "a new batch of 1,000 rows": median(lambda turn: opened().watch(batch(spare + turn))),
        "a pass over all the old files": median(
            lambda _: command("watch", "--monitor", "long", "--batch", "inbox")
        ),
        "the same with `--json`": median(
            lambda _: command("watch", "--monitor", "long", "--batch", "inbox", "--json")
        ),
    }


def dashboard_share(first: int) -> float:
    """Return what the dashboard adds to a folder of new batches, as a share of the rest."""
    spent, draw = [], Dashboard._draw
    Path(folder := f"new-{first}").mkdir()
    for number in range(first, first + SHORT):
        batch(number).to_csv(f"{folder}/{number}.csv", index=False)

    def timed_draw(*arguments: Any) -> None:
        start = time.perf_counter()
        draw(*arguments)
        spent.append(time.perf_counter() - start)

    with mock.patch.object(Dashboard, "_draw", timed_draw):
        whole, _ = timed(lambda: calibmon.Monitor("long").watch(folder, plots="none"))
    return sum(spent) / (whole - sum(spent))


def measured(first_early: int, spare: int) -> tuple[dict[str, tuple[float, int]], float]:
    mlflow.set_tracking_uri(f"sqlite:///{Path('mlflow.db').absolute()}")
    calibmon.Monitor("long").watch(batch(spare - 1))  # This pays for the imports.
    return figures(first_early, spare), dashboard_share(spare + HELD_BACK)


def apart(*arguments: int) -> tuple[dict[str, tuple[float, int]], float]:
    """Measure in a process that does not hold all that building the history has left in memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measured, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=2_000)
    parser.add_argument("--keep", help="a folder to build the store in, which then stays")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(given.keep or folder):
        mlflow.set_tracking_uri(f"sqlite:///{Path('mlflow.db').absolute()}")
        Path("inbox").mkdir()
        monitor = calibmon.Monitor.create(
            name="long", scores="p", target="y", id="id", features="x", reference=batch(0, 5_000)
        )
        add(monitor, range(1, SHORT + 1))
        short, short_share = apart(1, 10**6)
        add(monitor, range(SHORT + 1, given.batches + 1))
        long, long_share = apart(1 + HELD_BACK, 2 * 10**6)
    print_header("work", f"at {SHORT} batches", f"at {given.batches:,}", "ratio")
    for work in short:
        cells = [
            seconds(took) + (f", {size / 1e6:.2f} MB stored" if size else "")
            for took, size in (short[work], long[work])
        ]
        print_row(work, *cells, f"{long[work][0] / short[work][0]:.2f}x")
    print_row("the dashboard adds to a folder of 30", f"{short_share:.1%}", f"{long_share:.1%}", "")


if __name__ == "__main__":
    main()

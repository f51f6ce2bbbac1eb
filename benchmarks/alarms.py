"""False alarms in a year of unchanged batches, and the delay before a real change alarms."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.streams import Stream, World
from benchmarks.tables import print_header, print_row

MISCALIBRATED = World(slope=0.6, intercept=0.3)
QUIET = [
    *(
        (name, world, rows)
        for name, world in (("calibrated", World()), ("miscalibrated", MISCALIBRATED))
        for rows in (100, 1_000, 50_000)
    ),
    ("rare (1%)", World(mean=-5, spread=1), 1_000),
    ("5 slices", World(groups=5), 1_000),
    ("clusters of 10", World(cluster_rows=10), 1_000),
    ("days that differ by 0.5, after day 20", World(day_spread=0.5), 1_000),
]
CHANGES = {
    "slope 0.7": World(slope=0.7),
    "intercept +0.4": World(intercept=0.4),
    "intercept -0.4": World(intercept=-0.4),
    "5% foreign rows": World(ood=0.05),
    "30% foreign rows": World(ood=0.3),
    "intercept +0.8": World(intercept=0.8),
    "AUROC 0.81 to 0.72, still calibrated": World(spread=0.9),
}


def one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


def ever_alarms(world: World, rows: int, seed: int) -> bool:
    stream = Stream(world, seed)
    stream.run(world, rows, 20 if world.day_spread else 0)
    return any(stream.add(world, rows).alarms for _ in range(365))


def delays(world: World, seed: int) -> tuple[int, int, bool]:
    """Count the batches until the alarm, after 20 quiet ones, and until it clears afterwards.

    Tell also whether it names the batch with which the change began.
    """
    stream = Stream(World(), seed)
    stream.run(World(), 1_000, 20)
    opened = ((count, stream.add(world, 1_000).alarms) for count in range(1, 100))
    raised, alarms = next((each for each in opened if each[1]), (100, ()))
    cleared = (count for count in range(1, 100) if not stream.add(World(), 1_000).alarms)
    return raised, next(cleared, 100), {alarm.since for alarm in alarms} == {"batch 21"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=100)
    parser.add_argument("--years", type=int, default=100, help="of each unchanged model")
    parser.add_argument("--processes", type=int)
    given = parser.parse_args()
    streams = given.streams
    with ProcessPoolExecutor(given.processes, get_context("spawn"), one_thread) as pool:
        print_header(
            "change",
            "median batches to alarm",
            "in the first",
            "within 2",
            "`since` is right, if in the first",
            "median batches to clear",
        )
        for name, world in CHANGES.items():
            raised, cleared, is_right = np.array(
                list(pool.map(partial(delays, world), range(streams)))
            ).T
            print_row(
                name,
                f"{np.median(raised):g}",
                f"{np.mean(raised == 1):.0%}",
                f"{np.mean(raised <= 2):.0%}",
                f"{is_right[raised == 1].sum()} of {(raised == 1).sum()}",
                f"{np.median(cleared):g}",
            )
        print_header("unchanged model", "rows a batch", "streams of 365 batches that ever alarm")
        for name, world, rows in QUIET:
            alarmed = sum(pool.map(partial(ever_alarms, world, rows), range(given.years)))
            print_row(name, f"{rows:,}", f"{alarmed} of {given.years}")


if __name__ == "__main__":
    main()

"""Timing side by side, and printing results as Markdown."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def race(*contenders: Callable[[], Any], rounds: int = 5) -> tuple[list[float], list[Any]]:
    """Median seconds and a result for each. They take turns, after a round to warm up."""
    results = [contender() for contender in contenders]
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for own, contender in zip(times, contenders, strict=True):
            start = time.perf_counter()
            contender()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times], results


def seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 1 else f"{value:.3g} s"


def print_ratio(work: str, ours: float, peer: str, theirs: float, target: float | None) -> None:
    print_row(
        work,
        seconds(ours),
        peer,
        seconds(theirs),
        f"{theirs / ours:.3g}x",
        f"{target:g}x" if target else "",
    )

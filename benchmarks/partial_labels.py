"""Alarms and corrections when only some rows have a label."""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from benchmarks.streams import SCALE, Stream, World
from benchmarks.tables import print_header, print_row
from calibmon.errors import Refused
from calibmon.pipeline.trusting import LabelledPart, rows_to_learn_from
from calibmon.recalibration.judging import try_correction
from calibmon.scoring.output_spec import OutputSpec
from calibmon.scoring.records import record_table, uncorrected_predictions
from calibmon.serving.correction import Correction
from calibmon.settings import Settings
from calibmon.state.batch import LabelTerms

BIASED = {"85% of positives, 35% of negatives": (0.35, 0.85), "the other way round": (0.85, 0.35)}
AUDIT = 0.15
SPEC = OutputSpec(SCALE, Correction("logits", (0, 1), 1, 0), "error")


def alarms_falsely(world: World, rows: int, batches: int, seed: int) -> bool:
    stream = Stream(World(), seed)
    return any(stream.add(world, rows).alarms for _ in range(batches))


def alarms_while_labels_lag(world: World, rows: int, batches: int, seed: int) -> bool:
    """Every batch is the newest once, with some labels, and is complete by the next."""
    stream = Stream(World(), seed)
    for _ in range(batches):
        if stream.preview(world, rows).alarms:
            return True
        stream.add(World(), rows)
    return False


def registers(world: World, rows: int, batches: int, seed: int) -> bool:
    """Tell whether `recalibrate --method auto` would register a version on such batches."""
    random, parts = np.random.default_rng(seed), []
    for batch in (world.draw(rows, random) for _ in range(batches)):
        labels = pd.Series(batch.labels).astype(str).where(batch.labels >= 0)
        table = record_table(
            pd.DataFrame({"row": range(rows), "label": labels}), batch.scores.numpy()
        )
        parts.append(LabelledPart(table, LabelTerms(), 0))
    try:
        table = rows_to_learn_from(parts, SPEC)
        usable = uncorrected_predictions(table, SPEC, torch.device("cpu")).with_known_labels()
        return try_correction(usable, SPEC.correction, None, Settings(method="auto")).proved
    except Refused:
        return False


def delay(world: World, rows: int, earlier: int, seed: int) -> int:
    stream = Stream(World(), seed)
    for _ in range(earlier):
        stream.add(world, rows)
    shifted = replace(world, intercept=0.9)
    return next((count for count in range(1, 100) if stream.add(shifted, rows).alarms), 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.streams)
    print_header(
        "labelled",
        "rows a batch",
        "streams that alarm",
        "if only the newest batch lags",
        "that register",
    )
    for name, coverage in BIASED.items():
        for rows in (100, 400, 2_000):
            counts = (
                sum(trial(World(coverage=coverage), rows, given.batches, seed) for seed in seeds)
                for trial in (alarms_falsely, alarms_while_labels_lag, registers)
            )
            print_row(name, f"{rows:,}", *(f"{count} of {len(seeds)}" for count in counts))
    print_header("rows a batch", "batches before the shift", "audit", "as many rows, all labelled")
    for rows in (400, 1_000, 4_000):
        for earlier in (0, 10):
            contenders = (World(coverage=(AUDIT, AUDIT)), rows), (World(), round(AUDIT * rows))
            delays = ([delay(*each, earlier, seed) for seed in seeds] for each in contenders)
            shown = (f"median {np.median(own):g}, mean {np.mean(own):.2f}" for own in delays)
            print_row(f"{rows:,}", earlier, *shown)


if __name__ == "__main__":
    main()

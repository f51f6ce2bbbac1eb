"""How often the 95% intervals cover the truth, and the test rejects a calibrated model."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from scipy.special import expit, ndtr
from threadpoolctl import threadpool_limits

import calibmon
from benchmarks.tables import print_header, print_row

_CLUSTER_ROWS = 10
_CORRELATION = 0.3  # within a cluster, of the scores and of the outcomes' latent noise


@dataclass(frozen=True)
class Design:
    name: str
    mean: float = -1.0
    spread: float = 1.5
    clustered: bool = False
    weighted: bool = False

    def draw(
        self, rows: int, slope: float, intercept: float, random: np.random.Generator
    ) -> dict[str, Any]:
        clusters = np.arange(rows) // _CLUSTER_ROWS

        def normal() -> Any:
            shared = _CORRELATION * self.clustered
            return np.sqrt(shared) * random.normal(size=rows)[clusters] + np.sqrt(
                1 - shared
            ) * random.normal(size=rows)

        predicted = self.mean + self.spread * normal()
        # A copula: outcomes depend on each other, yet each has exactly its true probability.
        labels = ndtr(normal()) < expit(intercept + slope * predicted)
        return {
            "labels": labels,
            "probabilities": expit(predicted),
            "clusters": clusters if self.clustered else None,
            "weights": random.lognormal(0, 0.5, rows) if self.weighted else None,
        }


DESIGNS = [
    Design("independent"),
    Design("rare (5%)", mean=-3.4, spread=1.0),
    Design("clusters of 10", clustered=True),
    Design("weighted", weighted=True),
]


@cache
def true_ece(design: Design, slope: float, intercept: float) -> float:
    """By quadrature over the distribution of the scores."""
    z = np.linspace(-8, 8, 400_001)
    predicted = design.mean + design.spread * z
    gaps = (expit(intercept + slope * predicted) - expit(predicted)) * np.exp(-(z**2) / 2)
    return float(
        np.abs(np.bincount((expit(predicted) * 12).astype(int), gaps)).sum()
        / np.exp(-(z**2) / 2).sum()
    )


def simulate(design: Design, rows: int, repeats: int) -> list[str]:
    torch.set_num_threads(1)
    threadpool_limits(1)
    random, cells = np.random.default_rng(rows), []
    for slope, intercept in ((1.0, 0.0), (0.7, -0.3)):
        truth = {"slope": slope, "intercept": intercept, "ece": true_ece(design, slope, intercept)}
        found = [
            calibmon.assess(**design.draw(rows, slope, intercept, random)).metrics
            for _ in range(repeats)
        ]
        for name, value in truth.items():
            covered = [
                m[f"{name}_low"] <= value <= m[f"{name}_high"] for m in found if f"{name}_low" in m
            ]
            cells.append(f"{np.mean(covered):.1%}")
        cells.append(f"{np.mean([m['calibration_p_value'] < 0.05 for m in found]):.1%}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    covered = ("slope", "intercept", "ECE")
    print_header(
        "design",
        "rows",
        *(f"calibrated: {n}" for n in (*covered, "rejected")),
        *(f"miscalibrated: {n}" for n in (*covered, "rejected")),
    )
    cases = [(design, rows) for design in DESIGNS for rows in (200, 2_000, 20_000)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for (design, rows), work in [
            (case, pool.submit(simulate, *case, repeats)) for case in cases
        ]:
            print_row(design.name, f"{rows:,}", *work.result())


if __name__ == "__main__":
    main()

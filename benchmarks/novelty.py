"""AUROC of calibmon's novelty score beside the usual single scores, on real cases."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.novelty_cases import Case, shapes, suite
from benchmarks.product import Watcher
from benchmarks.public_data import encoder
from benchmarks.tables import print_header, print_row

METHODS = ["max-softmax", "energy", "Mahalanobis", "neighbours", "IsolationForest"]


def single_scores(case: Case, watcher: Watcher) -> Callable[[Any], list[Any]]:
    """Distances are on a network's hidden layer, as published, and otherwise on scaled inputs."""
    flavour, correction = watcher.scorer.flavour, watcher.against.baseline.output_spec.correction
    table = None if flavour.is_network else encoder().fit(case.reference)

    def describe(rows: Any) -> tuple[Any, Any]:
        scored = flavour.score(rows, hidden=table is None)
        return correction.uncorrected_logits(
            scored.scores
        ), scored.hidden if table is None else table.transform(rows)

    logits, known = describe(case.reference)
    predicted = logits.argmax(1)
    means = pd.DataFrame(known).groupby(predicted).mean()
    covariance = LedoitWolf(assume_centered=True).fit(known - means.loc[predicted].to_numpy())
    neighbours, forest = (
        NearestNeighbors(n_neighbors=5).fit(known),
        IsolationForest(random_state=0).fit(known),
    )

    def scores(rows: Any) -> list[Any]:
        logits, values = describe(rows)
        return [
            -softmax(logits, axis=1).max(1),
            -logsumexp(logits, axis=1).round(9),  # constant for a model that gives probabilities
            np.min([covariance.mahalanobis(values - mean) for mean in means.to_numpy()], axis=0),
            neighbours.kneighbors(values)[0][:, -1],
            -forest.score_samples(values),
        ]

    return scores


def measure(case: Case) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        watcher = Watcher(case.model, case.reference, Path(folder))
        others = single_scores(case, watcher)

        def every_score(rows: Any) -> tuple[float, list[Any]]:
            report, p_values = watcher.watch(rows)
            return report.metrics["ood_share"], [-p_values, *others(rows)]

        (false_flags, ordinary), areas = every_score(case.ordinary), {}
        for name, rows in case.strange.items():
            flags, strange = every_score(rows)
            truth = np.repeat([0, 1], [len(case.ordinary), len(rows)])
            areas[name] = [
                roc_auc_score(truth, np.concatenate(pair))
                for pair in zip(ordinary, strange, strict=True)
            ]
            print_row(
                f"{case.name}: {name}",
                *(f"{area:.3f}" for area in areas[name]),
                f"{flags:.1%}",
                f"{false_flags:.1%}",
            )
    return areas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of letters.csv, credit.csv and flights.csv.gz"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header("case", "calibmon", *METHODS, "flagged", "ordinary rows flagged")
    areas = np.array(
        [row for case in suite(arguments.data, arguments.seed) for row in measure(case).values()]
    )
    print_row("mean", *(f"{area:.3f}" for area in areas.mean(0)), "", "")
    measure(next(shapes(arguments.seed)))
    errors = 1 - areas.mean(0)
    print(
        f"\nWorst case {areas[:, 0].min():.3f}; furthest under a case's best single score "
        f"{(areas[:, 1:].max(1) - areas[:, 0]).max():.3f}; mean error "
        f"{errors[0] / errors[1:].min():.2f} of the best single method's."
    )


if __name__ == "__main__":
    main()

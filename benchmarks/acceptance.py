"""Does `accept_threshold` keep its promise, and accept as many rows as MAPIE's controller?

Run as `python -m benchmarks.acceptance FOLDER`, where the folder has files of logits and labels.
Half of each file's rows choose the threshold, and the other half count its errors.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from mapie.risk_control import BinaryClassificationController
from scipy.special import softmax

import calibmon
from benchmarks.tables import print_header, print_row

MAX_ERRORS = (0.02, 0.05, 0.1)


def mapies_threshold(confidence: np.ndarray, is_right: np.ndarray, max_error: float) -> float:
    """The precision of "this label is right" is the accuracy among the accepted rows."""
    controller = BinaryClassificationController(
        lambda own: np.column_stack([1 - own, own]), "precision", 1 - max_error, 0.95
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(confidence, is_right.astype(int))
    return min(controller.valid_predict_params, default=np.inf)


def outcomes(logits: np.ndarray, labels: np.ndarray, max_error: float, seed: int) -> list[float]:
    """Return the accepted share and whether the promise broke, for calibmon and then MAPIE."""
    given, new = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)
    confidence, is_right = softmax(logits, axis=1).max(1), logits.argmax(1) == labels
    classes = range(logits.shape[1])
    own = calibmon.accept_threshold(
        labels[given], logits=logits[given], classes=list(classes), max_error=max_error
    )
    found = []
    for threshold in own.threshold, mapies_threshold(confidence[given], is_right[given], max_error):
        accepted = confidence[new] >= threshold
        found += [accepted.mean(), (~is_right[new] & accepted).sum() > max_error * accepted.sum()]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--max-errors", type=float, nargs="+", default=MAX_ERRORS)
    given = parser.parse_args()
    print_header("logits", "rows", "`max_error`", "accepted", "broken", "MAPIE accepts", "broken")
    for path in sorted(given.folder.glob("*.npz")):
        with np.load(path) as file:
            logits, labels = file["logits"].astype(float), file["labels"]
        for max_error in given.max_errors:
            seeds = range(given.first_seed, given.first_seed + given.splits)
            means = np.mean([outcomes(logits, labels, max_error, seed) for seed in seeds], axis=0)
            print_row(path.stem, f"{len(labels):,}", max_error, *(f"{own:.1%}" for own in means))


if __name__ == "__main__":
    main()

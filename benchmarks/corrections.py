"""Held-out log loss of the method `auto` beside scikit-learn's three calibrations."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import calibmon
from benchmarks.public_data import load, tabular
from benchmarks.tables import print_header, print_row
from calibmon.recalibration.judging import try_correction
from calibmon.serving.correction import Correction
from calibmon.settings import Settings
from calibmon.stats.predictions import Predictions

MODELS = {
    "letters": {
        "forest": RandomForestClassifier(random_state=0),
        "network": MLPClassifier((128, 128), max_iter=100, random_state=0),
        "logistic": LogisticRegression(max_iter=1000),
    },
    "flights": {
        "boosting": HistGradientBoostingClassifier(
            max_iter=300, early_stopping=False, random_state=0
        ),
        "forest": RandomForestClassifier(min_samples_leaf=3, random_state=0, n_jobs=-1),
    },
}
PEERS = ("temperature", "sigmoid", "isotonic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of letters.csv and flights.csv.gz")
    folder = parser.parse_args().data
    print_header(
        "model", "uncorrected", "auto", *PEERS, "auto less the best of those (95% interval)"
    )
    for name, classifiers in MODELS.items():
        features, labels = load(folder, name)
        labels = pd.factorize(labels, sort=True)[0]
        # Flights train on the first quarter and are corrected on later months.
        order = np.random.default_rng(0).permutation(len(labels))
        cut = len(labels) // 2 if name == "letters" else 78_000
        training, rest = (
            (order[:cut], order[cut:])
            if name == "letters"
            else (order[order < cut], order[order >= cut][:40_000])
        )
        for kind, classifier in classifiers.items():
            model = tabular(classifier).fit(features.iloc[training], labels[training])
            scores, truth = model.predict_proba(features.iloc[rest]), labels[rest]
            scale = calibmon.assess(truth, probabilities=scores, resamples=0).score_spec
            none = Correction("probabilities", scale.classes, scale.positive, scale.epsilon)
            trial = try_correction(
                Predictions(torch.tensor(scores), scale, truth), none, None, Settings(method="auto")
            )
            fitting, judging = trial.split.fitting, trial.split.judging
            answers = [trial.correction.probabilities(scores[judging])]
            for method in PEERS:
                peer = CalibratedClassifierCV(FrozenEstimator(model), method=method)
                answers.append(
                    peer.fit(features.iloc[rest[fitting]], truth[fitting]).predict_proba(
                        features.iloc[rest[judging]]
                    )
                )
            ours, *theirs = (
                -np.log(p[np.arange(len(judging)), truth[judging]].clip(1e-15)) for p in answers
            )
            gap = ours - min(theirs, key=np.mean)
            margin = 1.96 * gap.std() / np.sqrt(len(gap))
            print_row(
                f"{name}, {kind}",
                f"{trial.before.metrics['log_loss']:.4f}",
                f"{ours.mean():.4f} ({trial.method})",
                *(f"{each.mean():.4f}" for each in theirs),
                f"{gap.mean():+.4f} ({gap.mean() - margin:+.4f} to {gap.mean() + margin:+.4f})",
            )


if __name__ == "__main__":
    main()

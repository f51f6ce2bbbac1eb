"""Log loss of real streams, week by week, under what was live before each week's labels came."""

import argparse
import logging
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import calibmon
from benchmarks.real_streams import STREAMS, RealStream, real_stream
from benchmarks.tables import print_header, print_row
from calibmon.recalibration.forward import trial_forward
from calibmon.recalibration.history import Course, History
from calibmon.recalibration.judging import judge
from calibmon.serving.correction import Correction
from calibmon.settings import Settings
from calibmon.stats.predictions import Predictions, ScoreSpec

HALF_LIVES = (np.inf, 26, 13, 8, 4, 2, 1, 0.5)  # in weeks
STABLE_REFERENCE_DAYS, STABLE_WEEKS = 56, 52
QUIET = {"plots": "none", "evidently": "never", "resamples": 0}


def weeks_of(stream: RealStream) -> list[pd.DataFrame]:
    later = stream.later
    return [rows for _, rows in later.groupby((later["date"] - later["date"].min()).dt.days // 7)]


def with_log_odds(stream: RealStream) -> RealStream:
    reference, later = (own.assign(x=logit(own["p"])) for own in (stream.reference, stream.later))
    return replace(stream, reference=reference, later=later)


def shuffled(stream: RealStream, seed: int) -> RealStream:
    """Deal out the later days at random, so that they vary as they did, but nothing drifts."""
    days, start = pd.factorize(stream.later["date"])[0], pd.Timestamp("2020-01-06")
    days = np.random.default_rng(seed).permutation(days.max() + 1)[days]
    rows = stream.later.assign(date=start + pd.to_timedelta(days, unit="D"))
    is_later = days >= STABLE_REFERENCE_DAYS
    is_in_the_year = days < STABLE_REFERENCE_DAYS + 7 * STABLE_WEEKS
    return replace(stream, reference=rows[~is_later], later=rows[is_later & is_in_the_year])


def total_loss(log_odds: np.ndarray, rows: pd.DataFrame) -> float:
    return float(np.logaddexp(0, (1 - 2 * rows["y"]) * log_odds).sum())


def platt_loss(known: pd.DataFrame, week: pd.DataFrame, half_life: float = np.inf) -> float:
    weights = 0.5 ** ((known["date"].max() - known["date"]).dt.days / 7 / half_life)
    line = LogisticRegression(C=1e9).fit(known[["x"]], known["y"], weights)
    return total_loss(line.decision_function(week[["x"]]), week)


def simple_methods(stream: RealStream, delay: int) -> list[float]:
    """Return the loss uncorrected, and with Platt once, on all history and with a decay."""
    weeks, once, by_half_life, decay = weeks_of(stream), 0.0, [], 0.0
    for number, week in enumerate(weeks):
        labelled = max(number - delay + 1, 0)
        known = pd.concat([stream.reference, *weeks[:labelled]])
        once += platt_loss(stream.reference, week)
        by_half_life.append([platt_loss(known, week, own) for own in HALF_LIVES])
        decay += by_half_life[-1][np.sum(by_half_life[:labelled], axis=0).argmin()]
    totals = total_loss(stream.later["x"], stream.later), once, np.sum(by_half_life, 0)[0], decay
    return [total / len(stream.later) for total in totals]


def monitored(stream: RealStream, delay: int, has_inputs: bool) -> tuple[float, int]:
    """Run a monitor in a store of its own. Return the loss that it served, and its versions."""
    model, features = stream.model, stream.features
    if not has_inputs:
        features = ["x"]
        model = LogisticRegression().fit(pd.DataFrame({"x": [0.0, 1.0]}), [0, 1])
        model.coef_[:], model.intercept_[:] = 1, 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.sklearn.log_model(
            model,
            name="model",
            registered_model_name="model",
            pip_requirements=["scikit-learn"],
            serialization_format="cloudpickle",
        )
        columns, live = [*features, "id", "date"], None
        monitor = calibmon.Monitor.create(
            model="models:/model/1",
            reference=stream.reference[[*columns, "y"]],
            **{"features": features, "target": "y", "id": "id", "time": "date"} | QUIET,
        )
        weeks, total, versions = weeks_of(stream), 0.0, 0
        for number, week in enumerate(weeks):
            if number >= delay:
                monitor.labels(weeks[number - delay][["id", "y"]])
            if (not number or number >= delay) and monitor.recalibrate(method="auto").registered:
                monitor.promote()
                live, versions = mlflow.pyfunc.load_model("models:/model@champion"), versions + 1
            served = week["p"]
            if live is not None:
                served = live.predict(week[features], params={"output": "probabilities"})[1]
            total += total_loss(logit(served.to_numpy()), week)
            monitor.watch(week[columns], batch=f"week {number}")
    return total / len(stream.later), versions


def unmonitored(stream: RealStream, delay: int) -> tuple[float, int]:
    """Return the same from the fit and its gate alone, with no store and so with no alarms."""
    weeks, spec = weeks_of(stream), ScoreSpec("logits", (0, 1), 1, 0)
    live, first_unseen, total, versions = Correction("logits", (0, 1), 1, 0), 0, 0.0, 0
    for number, week in enumerate(weeks):
        if not number or number >= delay:
            parts = [stream.reference, *weeks[: max(number - delay + 1, 0)]]
            known = pd.concat([own.sort_values("date").assign(n=n) for n, own in enumerate(parts)])
            rows = Predictions(torch.tensor(known[["x"]].to_numpy()), spec, known["y"].to_numpy())
            names = tuple(map(str, range(number + 1)))
            course = Course(names, names, True, first_unseen)
            history = History(rows, known["n"].to_numpy(), known["date"].to_numpy(), course)
            settings = Settings(method="auto", resamples=0)
            found = judge(trial_forward(history, live, settings), rows, live, settings)
            if found.proved:
                live, first_unseen, versions = found.correction, len(parts), versions + 1
        total += total_loss(np.diff(live.logits(week[["x"]].to_numpy()))[:, 0], week)
    return total / len(stream.later), versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the three streams' files")
    parser.add_argument("--streams", nargs="+", default=list(STREAMS), choices=list(STREAMS))
    parser.add_argument("--delays", nargs="+", type=int, default=[1, 4], help="weeks until labels")
    parser.add_argument("--shuffle", type=int, metavar="SEED", help="make the streams stable")
    parser.add_argument("--inputs", action="store_true", help="watch the models' inputs too")
    parser.add_argument("--no-store", action="store_true", help="be quick, without the alarms")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print_header(
        *("stream, weeks until labels", "uncorrected", "Platt once", "Platt on all history"),
        *("decay", "calibmon", "over the best of those", "versions", "weeks"),
    )
    for name in given.streams:
        stream = with_log_odds(real_stream(given.data, name))
        stream = stream if given.shuffle is None else shuffled(stream, given.shuffle)
        for delay in given.delays:
            others = simple_methods(stream, delay)
            ours, versions = (
                unmonitored(stream, delay)
                if given.no_store
                else monitored(stream, delay, given.inputs)
            )
            losses = (f"{loss:.4f}" for loss in (*others, ours))
            excess = f"{ours / min(others) - 1:+.2%}"
            print_row(f"{name}, {delay}", *losses, excess, versions, len(weeks_of(stream)))


if __name__ == "__main__":
    main()

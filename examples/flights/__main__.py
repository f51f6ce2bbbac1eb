"""Run with `make demo-flights`, or `python -m examples.flights [--until DATE]`."""

import argparse
import logging
import warnings
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import calibmon
from examples.flights.data import CATEGORIES, FEATURES, flights

WEEK = pd.Timedelta(days=7)
WEEKS_BETWEEN_TRIES = 4  # to recalibrate, where no alarm asks for it


def log_model(training: pd.DataFrame) -> str:
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    boosting = HistGradientBoostingClassifier(
        categorical_features=[0, 1, 2], max_iter=300, early_stopping=False, random_state=0
    )
    model = make_pipeline(
        make_column_transformer((encoder, CATEGORIES), remainder="passthrough"), boosting
    )
    model.fit(training[FEATURES], training["status"])
    with mlflow.start_run(run_name="train"):
        logged = mlflow.sklearn.log_model(
            model,
            name="model",
            registered_model_name="delays",
            signature=mlflow.models.infer_signature(training[FEATURES]),
            skops_trusted_types=skops.io.get_untrusted_types(data=skops.io.dumps(model)),
            pip_requirements=["scikit-learn", "skops"],
        )
    return logged.registered_model_version


def replay(monitor: calibmon.Monitor, rows: pd.DataFrame, until: str) -> None:
    """Each week brings its flights and last week's labels, and the team does what alarms advise."""
    alarmed = set()
    for weeks, monday in enumerate(pd.date_range("2013-04-01", until, freq="7D")):
        week, last_week = (
            rows[rows["date"].between(start, start + WEEK, "left")]
            for start in (monday, monday - WEEK)
        )
        days = monitor.watch(week.drop(columns="status"), plots="none")
        if weeks:
            monitor.labels(last_week[["flight_id", "status"]], plots="none")
        alarms = {alarm.kind: alarm for alarm in monitor.status().alarms}
        print(f"Week of {monday:%d %b}: {len(days)} batches; alarms: {', '.join(alarms) or 'none'}")
        for kind in alarms.keys() - alarmed:
            print(f"  {alarms[kind].message}")
        alarmed = set(alarms)
        is_advised = any(alarm.next.startswith("calibmon recalibrate") for alarm in alarms.values())
        if is_advised or (weeks and weeks % WEEKS_BETWEEN_TRIES == 0):
            outcome = monitor.recalibrate(method="auto")
            print(f"  {outcome.reason}")
            if outcome.registered:
                print(f"  Promoted version {monitor.promote().version}.")


def losses_by_month(history: pd.DataFrame) -> pd.DataFrame:
    """Set the loss of what was served beside that of the uncorrected model, on the same days."""
    served = history.dropna(subset="log_loss")
    plain = served.get("uncorrected_log_loss", served["log_loss"]).fillna(served["log_loss"])
    losses = pd.DataFrame({"served": served["log_loss"], "uncorrected": plain})
    months, rows = served["time"].dt.strftime("%Y-%m"), served["labelled_rows"]
    return losses.mul(rows, axis=0).groupby(months).sum().div(rows.groupby(months).sum(), axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--until", default="2013-12-31", help="the last week to replay")
    until = parser.parse_args().until
    warnings.filterwarnings("ignore", "Hint: Inferred schema")
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    mlflow.set_experiment("flights")
    rows = flights()
    winter = rows[rows["date"] < "2013-04-01"]
    # Flights of one day share its weather, so whole days are held out.
    is_reference = winter["date"].dt.dayofyear % 3 == 0
    version = log_model(winter[~is_reference])
    monitor = calibmon.Monitor.create(
        name=f"delays-{version}",
        model=f"models:/delays/{version}",
        reference=winter[is_reference],
        target="status",
        positive="late",
        id="flight_id",
        time="date",
        slice="origin",
        every="day",
        evidently="never",
        alias=f"champion-{version}",
    )
    replay(monitor, rows, until)
    print(f"\nLog loss:\n{losses_by_month(monitor.history()).round(4).to_string()}\n")
    print(monitor.report("flights.html"))
    print(f"\nSee the monitor with: cd {Path.cwd().name} && mlflow ui")
    print(monitor.status().links["Dashboard"])


if __name__ == "__main__":
    main()

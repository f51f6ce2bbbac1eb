"""Run with `make demo-flights`, or `python -m examples.flights [--until DATE]`."""

import argparse
import json
import logging
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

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
# One day's storm is no reason to change a model, so the team waits for this many labelled weeks.
WEEKS_BEFORE_RECALIBRATING = 6


def command(line: str) -> list[dict[str, Any]]:
    done = subprocess.run(
        [sys.executable, "-m", "calibmon", *line.split(), "--json"], capture_output=True, text=True
    )
    if done.returncode not in (0, 3, 4):  # fine, alarm, refused
        raise SystemExit(done.stderr)
    return [json.loads(each) for each in done.stdout.splitlines()]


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


def replay(rows: pd.DataFrame, until: str) -> pd.Timestamp | None:
    """Returns the day of the promotion. Each week brings its flights, and last week's labels."""
    promoted, alarmed = None, set()
    for weeks, monday in enumerate(pd.date_range("2013-04-01", until, freq="7D")):
        week, last_week = (
            rows[rows["date"].between(start, start + WEEK, "left")]
            for start in (monday, monday - WEEK)
        )
        week.drop(columns="status").to_csv("week.csv", index=False)
        days = command("watch --batch week.csv --every day --evidently never")
        if weeks:
            last_week[["flight_id", "status"]].to_csv("labels.csv", index=False)
            command("labels labels.csv")
        alarms = {alarm["kind"]: alarm["message"] for alarm in command("status")[0]["alarms"]}
        print(
            f"Week of {monday:%d %b}: {len(days)} batches; alarms: {', '.join(alarms) or 'none'}",
            flush=True,
        )
        for kind in alarms.keys() - alarmed:
            print(f"  {alarms[kind]}")
        alarmed = set(alarms)
        if promoted is None and "calibration" in alarms and weeks >= WEEKS_BEFORE_RECALIBRATING:
            (outcome,) = command("recalibrate --method auto")
            print(f"  {outcome['reason']}")
            if outcome["registered"]:
                print(f"  Promoted version {command('promote')[0]['version']}.")
                promoted = monday + WEEK
    return promoted


def compare(rows: pd.DataFrame, version: str) -> pd.DataFrame:
    original = mlflow.sklearn.load_model(f"models:/delays/{version}")
    champion = mlflow.pyfunc.load_model("models:/delays@champion")
    months = {}
    for month, own in rows.groupby(rows["date"].dt.strftime("%Y-%m")):
        risks = {
            "without": original.predict_proba(own[FEATURES])[:, 0],
            "with": champion.predict(own[FEATURES], params={"output": "probabilities"})["late"],
        }
        found = {
            name: calibmon.assess(own["status"], probabilities=p, positive="late").metrics
            for name, p in risks.items()
        }
        months[month] = {
            (metric, name): found[name][metric]
            for metric in ("slope", "ece", "log_loss")
            for name in risks
        }
    return pd.DataFrame(months).T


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
    winter[is_reference].to_csv("reference.csv", index=False)
    command(
        f"init --model models:/delays/{version} --name delays-{version} --reference reference.csv "
        "--target status --positive late --id flight_id --time date --slice origin"
    )
    if (promoted := replay(rows, until)) is not None:
        print(f"\nFrom {promoted:%d %B} on, without and with the correction:")
        print(compare(rows[rows["date"] >= promoted], version).round(3).to_string())
    print(f"\nSee the monitor with: cd {Path.cwd().name} && mlflow ui")


if __name__ == "__main__":
    main()

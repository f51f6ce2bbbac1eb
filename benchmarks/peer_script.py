"""What a team would write without calibmon: MLflow's evaluator and Evidently's drift preset.

Arguments: a model URI, the reference, and batches. It prints each batch's log loss and finish time.
"""

import sys
import tempfile
import time

import mlflow
import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset

model, reference = mlflow.pyfunc.load_model(sys.argv[1]), pd.read_csv(sys.argv[2])
for path in sys.argv[3:]:
    batch = pd.read_csv(path)
    with mlflow.start_run(), tempfile.TemporaryDirectory() as folder:
        result = mlflow.models.evaluate(
            model,
            batch,
            targets="y",
            model_type="classifier",
            evaluators="default",
            evaluator_config={"log_model_explainability": False},
        )
        Report([DataDriftPreset()]).run(
            batch.drop(columns="y"), reference.drop(columns="y")
        ).save_html(f"{folder}/drift.html")
        mlflow.log_artifact(f"{folder}/drift.html")
    print(result.metrics["log_loss"], time.time(), flush=True)

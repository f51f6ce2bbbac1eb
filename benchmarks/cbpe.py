"""NannyML's estimates for benchmarks/accuracy.py. Its dependencies clash with calibmon's."""

import json
import os
import sys
from pathlib import Path

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"

import nannyml
import pandas as pd

reference, batches = (
    pd.read_csv(Path(sys.argv[1], f"{name}.csv")) for name in ("reference", "batches")
)
columns = {int(name[1:]): name for name in reference if name[1:].isdigit()}
estimator = nannyml.CBPE(
    metrics=["accuracy"],
    y_true="y",
    y_pred="predicted",
    y_pred_proba="p1" if len(columns) == 2 else columns,
    problem_type="classification_binary" if len(columns) == 2 else "classification_multiclass",
    chunk_size=int(sys.argv[2]),
)
result = estimator.fit(reference).estimate(batches.drop(columns="y")).filter(period="analysis")
print(json.dumps(result.to_df()[("accuracy", "value")].tolist()))

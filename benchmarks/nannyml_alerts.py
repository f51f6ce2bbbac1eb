"""NannyML's daily alerts for benchmarks/real_alarms.py. Its dependencies clash with calibmon's."""

import json
import os
import sys
from pathlib import Path

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"

import nannyml
import pandas as pd


def alerts(number: int) -> list[bool]:
    """Watch AUROC, accuracy and the score's drift, at the default thresholds."""
    reference, days = (
        pd.read_csv(Path(sys.argv[1], f"{number}-{part}.csv"))
        .sort_values("date", ignore_index=True)
        .assign(predicted=lambda rows: (rows["p"] >= 0.5).astype(int))
        for part in ("reference", "days")
    )
    daily = {"timestamp_column_name": "date", "chunk_period": "D"}
    performance = nannyml.PerformanceCalculator(
        metrics=["roc_auc", "accuracy"],
        y_true="y",
        y_pred="predicted",
        y_pred_proba="p",
        problem_type="classification_binary",
        **daily,
    )
    drift = nannyml.UnivariateDriftCalculator(column_names=["p"], **daily)
    tables = [
        each.fit(reference).calculate(days).filter(period="analysis").to_df()
        for each in (performance, drift)
    ]
    flags = [table[[name for name in table if name[-1] == "alert"]].any(axis=1) for table in tables]
    return (flags[0] | flags[1]).tolist()


print(json.dumps([alerts(number) for number in range(int(sys.argv[2]))]))

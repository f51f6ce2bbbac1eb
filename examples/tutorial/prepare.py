"""Logs a model of made-up card payments as fraud/1, and writes the tutorial's files here."""

import mlflow
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

FEATURES = ["log_amount", "distance", "hour", "card_age"]
random = np.random.default_rng(0)


def payments(prefix: str, count: int, signal: float, shift: float = 0) -> pd.DataFrame:
    values = random.normal(size=(count, len(FEATURES))).round(3)
    risk = signal * values @ [1.0, 0.7, 0.3, -0.6] - 1.2 * signal + shift
    return pd.DataFrame(values, columns=FEATURES).assign(
        txn=[f"{prefix}{number:05d}" for number in range(count)],
        outcome=np.where(risk + random.logistic(size=count) > 0, "fraud", "ok"),
    )


# The features tell less than they did in training, so the model is overconfident.
training = payments("t", 5_000, signal=1.8)
model = LogisticRegression().fit(training[FEATURES], training["outcome"])
mlflow.sklearn.log_model(
    model,
    name="model",
    registered_model_name="fraud",
    input_example=training[FEATURES].head(),
    pip_requirements=["scikit-learn", "skops"],
)
payments("h", 5_000, signal=1).to_csv("holdout.csv", index=False)
# In the new batch fraud has also become more common, which only its labels will show.
new = payments("n", 4_000, signal=1, shift=0.9)
new.drop(columns="outcome").to_csv("new.csv", index=False)
new[["txn", "outcome"]].to_csv("outcomes.csv", index=False)

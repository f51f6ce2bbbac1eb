"""Public tables that have a timeline, each with a boosted model fitted on its first days."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

# The file, its id, its target and positive class, and the days that the model may learn from.
STREAMS = {
    "flights": ("flights.csv.gz", "flight_id", "status", "late", 90),
    "hotel": ("hotel.csv.gz", "id", "is_canceled", 1, 270),
    "electricity": ("electricity.csv.gz", "id", "up", 1, 300),
}


@dataclass(frozen=True)
class RealStream:
    """Its frames have the inputs, and `id`, `date`, `y` and the model's score `p`."""

    model: Any
    features: list[str]
    reference: pd.DataFrame  # every third of the first days, which the model has not seen
    later: pd.DataFrame


def real_stream(folder: Path, name: str) -> RealStream:
    file, identifier, target, positive, first_days = STREAMS[name]
    rows = pd.read_csv(folder / file).rename(columns={identifier: "id"})
    rows["y"] = (rows.pop(target) == positive).astype(int)
    if "date" not in rows:
        rows["date"] = pd.Timestamp("1996-05-07") + pd.to_timedelta(rows.pop("day"), unit="D")
    rows["date"] = pd.to_datetime(rows["date"])
    features = [column for column in rows if column not in ("id", "date", "y", "label_date")]
    day = (rows["date"] - rows["date"].min()).dt.days
    is_early, is_third = day < first_days, day % 3 == 0
    texts = [column for column in features if not pd.api.types.is_numeric_dtype(rows[column])]
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    model = make_pipeline(
        make_column_transformer((encoder, texts), remainder="passthrough"),
        HistGradientBoostingClassifier(early_stopping=False, random_state=0),
    )
    training = rows[is_early & ~is_third]
    rows["p"] = model.fit(training[features], training["y"]).predict_proba(rows[features])[:, 1]
    return RealStream(model, features, rows[is_early & is_third], rows[~is_early])

"""Public tables, read from a folder that the caller names, and ordinary models for them."""

from pathlib import Path

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TABLES = {
    "letters": ("letters.csv", "lettr"),
    "credit": ("credit.csv", "Status"),
    "flights": ("flights.csv.gz", "status"),
}


def load(folder: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    file, target = TABLES[name]
    table = pd.read_csv(folder / file)
    return table.drop(columns=[target, "flight_id", "date"], errors="ignore"), table[target]


def encoder() -> ColumnTransformer:
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=categories
    )


def tabular(classifier: BaseEstimator) -> Pipeline:
    return make_pipeline(encoder(), classifier)

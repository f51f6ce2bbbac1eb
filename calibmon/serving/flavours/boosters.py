"""XGBoost's and LightGBM's own model objects."""

import json
from typing import Any

import pandas as pd

from ..answers import NoScores
from ..correction import Correction
from ..views import holds_tensors
from .base import Flavour, Scored, as_array


def _not_a_classifier(objective: str) -> NoScores:
    return NoScores(
        f"The booster's objective {objective!r} gives no class probabilities. "
        "Train it with a logistic or softmax objective."
    )


def xgboost_frame(data: pd.DataFrame, booster: Any) -> Any:
    """Columns in the booster's order, with categories where it was trained on them."""
    if booster.feature_names is None:
        return as_array(data, (booster.num_features(),))
    data = data.rename(columns=str)[booster.feature_names]
    kinds = zip(booster.feature_names, booster.feature_types or (), strict=False)
    categorical = [name for name, kind in kinds if kind == "c"]
    if not categorical:
        return data
    # XGBoost refuses a category that it has not seen; to the trees it is a missing value.
    known = dict(booster.get_categories(export_to_arrow=True).to_arrow())
    changed = {}
    for name in categorical:
        categories = pd.Index(known[name].to_pandas())
        codes = categories.get_indexer(data[name].astype(object))
        changed[name] = pd.Categorical.from_codes(codes, categories)
    return data.assign(**changed)


def lightgbm_frame(data: pd.DataFrame, booster: Any) -> Any:
    """The same for LightGBM, which would read reordered columns without complaint."""
    by_booster_name = {str(column).replace(" ", "_"): column for column in data.columns}
    if set(booster.feature_name()) <= by_booster_name.keys():
        data = data[[by_booster_name[name] for name in booster.feature_name()]]
    elif holds_tensors(data.iloc[:, 0]) or not booster.pandas_categorical:
        return as_array(data, (booster.num_feature(),))
    if not booster.pandas_categorical:
        return data
    numbered = (
        booster.params.get("categorical_feature") or booster.params.get("categorical_column") or ()
    )
    categorical = [
        column
        for index, column in enumerate(data.columns)
        if index in numbered or not pd.api.types.is_numeric_dtype(data[column])
    ]
    return data.astype(dict.fromkeys(categorical, "category"))


class XGBoostBooster(Flavour):
    def inspect(self) -> None:
        self.feature_names = self.raw.feature_names
        if self.feature_names is None:
            self.shape = (self.raw.num_features(),)
        self._objective = json.loads(self.raw.save_config())["learner"]["objective"]["name"]

    def score(self, data: Any, hidden: bool = False) -> Scored:
        import xgboost

        gives_probabilities = self._objective in (
            "binary:logistic",
            "reg:logistic",
            "multi:softprob",
        )
        if not gives_probabilities and self._objective not in ("binary:logitraw", "multi:softmax"):
            raise _not_a_classifier(self._objective)
        rows = xgboost_frame(data, self.raw) if isinstance(data, pd.DataFrame) else data
        matrix = xgboost.DMatrix(rows, enable_categorical=True)
        scores = self.raw.predict(matrix, output_margin=not gives_probabilities)
        return Scored(
            scores.reshape(len(data), -1), "probabilities" if gives_probabilities else "logits"
        )

    def corrected_answer(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        if self._objective == "multi:softmax":
            return self.corrected_labels(data, params, correction)
        return super().corrected_answer(data, params, correction)


class LightGBMBooster(Flavour):
    def inspect(self) -> None:
        names = self.raw.feature_name()
        if names[0] == "Column_0":
            self.shape = (len(names),)
        else:
            self.feature_names = names

    def score(self, data: Any, hidden: bool = False) -> Scored:
        objective = self.raw.params.get("objective", "regression")
        if objective not in ("binary", "multiclass", "cross_entropy"):
            raise _not_a_classifier(objective)
        rows = lightgbm_frame(data, self.raw) if isinstance(data, pd.DataFrame) else data
        return Scored(self.raw.predict(rows).reshape(len(data), -1), "probabilities")

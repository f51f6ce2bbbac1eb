"""XGBoost's and LightGBM's own model objects."""

from functools import cached_property
from typing import Any

import pandas as pd

from ..answers import NoScores
from ..column_records import booster_categories, xgboost_objective
from ..correction import Correction
from ..frames import (
    as_categories,
    columns_named,
    in_reference_order,
    with_columns,
    without_categories,
)
from ..parts import library_name
from ..usage import Usage
from .base import Flavour, Scored, as_array, row_count

Categories = dict[str, list[Any] | None]


def _not_a_classifier(objective: str) -> NoScores:
    return NoScores(
        f"The booster's objective {objective!r} gives no class probabilities. "
        "Train it with a logistic or softmax objective."
    )


def booster_frame(data: Any, booster: Any, categories: Categories, usage: Usage) -> Any:
    """Return the columns in the booster's order, with categories where it was trained on them.

    LightGBM would read reordered columns without complaint, and both libraries would read
    categories of another type as missing. XGBoost refuses a category that it has not seen,
    though to the trees it is a missing value.
    """
    if not isinstance(data, pd.DataFrame):
        return data
    is_xgboost = library_name(booster) == "xgboost"
    names = booster.feature_names if is_xgboost else booster.feature_name()
    lists = None if is_xgboost else booster.pandas_categorical
    columns = columns_named(data, names) if names else None
    if columns is None and not (categories or lists):
        return as_array(data, (booster.num_features() if is_xgboost else booster.num_feature(),))
    data = data if columns is None else data[columns]
    own = dict(zip(names, data.columns, strict=True))
    known = {own[name]: values for name, values in categories.items()}
    if lists and not known:
        texts = [name for name, cells in data.items() if not pd.api.types.is_numeric_dtype(cells)]
        known = dict(zip(texts, lists, strict=True)) if len(texts) == len(lists) else {}
    changed = {name: without_categories(data[name]) for name in data.select_dtypes("category")}
    for name, values in known.items():
        if values is not None:
            changed[name] = as_categories(data[name], values)
        elif str(name) in usage.categories:
            changed[name] = in_reference_order(data[name], usage.categories[str(name)])
        else:
            changed[name] = data[name]
    data = with_columns(data, changed)
    return data.set_axis(names, axis=1) if is_xgboost else data


class _Booster(Flavour):
    @cached_property
    def _categories(self) -> Categories:
        return booster_categories(self.raw)

    @property
    def category_columns(self) -> list[str]:
        return list(self._categories)

    def prepare(self, data: Any) -> Any:
        return booster_frame(data, self.raw, self._categories, self.usage)


class XGBoostBooster(_Booster):
    def inspect(self) -> None:
        self.feature_names = self.raw.feature_names
        if self.feature_names is None:
            self.shape = (self.raw.num_features(),)
        self._objective = xgboost_objective(self.raw)

    def score(self, data: Any, hidden: bool = False) -> Scored:
        gives_probabilities = self._objective in (
            "binary:logistic",
            "reg:logistic",
            "multi:softprob",
        )
        if not gives_probabilities and self._objective not in ("binary:logitraw", "multi:softmax"):
            raise _not_a_classifier(self._objective)
        trees = {name: own for name, own in self.params.items() if name == "iteration_range"}
        scores = self._predict(data, trees | {"output_margin": not gives_probabilities})
        return Scored(
            scores.reshape(row_count(data), -1),
            "probabilities" if gives_probabilities else "logits",
        )

    def answer(self, data: Any, params: dict[str, Any]) -> Any:
        # MLflow's own wrapper cannot pass categories on.
        return self._predict(data, params) if self._categories else super().answer(data, params)

    def answers_with_scores(self, params: dict[str, Any]) -> bool:
        return not params

    def corrected_answer(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        if self._objective == "multi:softmax" and not params:
            return self.corrected_labels(data, params, correction)
        return super().corrected_answer(data, params, correction)

    def _predict(self, data: Any, params: dict[str, Any]) -> Any:
        import xgboost

        return self.raw.predict(
            xgboost.DMatrix(self.prepare(data), enable_categorical=True), **params
        )


class LightGBMBooster(_Booster):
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
        scores = self.raw.predict(self.prepare(data))
        return Scored(scores.reshape(row_count(data), -1), "probabilities")

    def answer(self, data: Any, params: dict[str, Any]) -> Any:
        return super().answer(self.prepare(data), params)

"""The scikit-learn interface, which XGBoost, LightGBM and CatBoost also offer."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ..answers import LABELS_ONLY, NoScores
from ..correction import Correction, log_softmax
from .base import Flavour, Scored, as_array
from .boosters import lightgbm_frame, xgboost_frame

_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda values: values,
    "logistic": lambda values: (1 + np.tanh(values / 2)) / 2,
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
}


class Estimator(Flavour):
    def inspect(self) -> None:
        raw = self.raw
        self._library = type(raw).__module__.partition(".")[0]
        classes = getattr(raw, "classes_", None)
        if classes is not None and isinstance(classes[0] if len(classes) else None, np.ndarray):
            raise NoScores("The model has several targets. Log one classifier per target.")
        self.classes = None if classes is None else np.asarray(classes).tolist()
        names = getattr(raw, "feature_names_in_", getattr(raw, "feature_names_", None))
        # LightGBM and CatBoost number the columns of a bare array.
        if names is not None and not all(re.fullmatch(r"(Column_)?\d+", str(n)) for n in names):
            self.feature_names = [str(name) for name in names]
        elif self.shape is None and (count := getattr(raw, "n_features_in_", 0)):
            self.shape = (count,)
        steps = getattr(getattr(raw, "best_estimator_", raw), "steps", [("", raw)])
        self._votes = getattr(steps[-1][1], "decision_function_shape", "") == "ovo"

    def prepare(self, data: Any) -> Any:
        if not isinstance(data, pd.DataFrame):
            return data
        if self._library == "lightgbm":
            data = lightgbm_frame(data, self.raw.booster_)
        elif self._library == "xgboost":
            data = xgboost_frame(data, self.raw.get_booster())
        elif self.feature_names is not None:
            data = data[self.feature_names]
        if self.feature_names is not None or self._library in ("lightgbm", "xgboost"):
            return data
        is_text = data.shape[1] == 1 and pd.api.types.is_string_dtype(data.iloc[:, 0])
        if is_text and self.shape in (None, ()):
            return data.iloc[:, 0].fillna("").to_numpy(object)  # vectorisers take a flat sequence
        return as_array(data, self.shape, self.dtype)

    def score(self, data: Any, hidden: bool = False) -> Scored:
        if hasattr(self.raw, "predict_proba"):
            scores, output = self.raw.predict_proba(self.prepare(data)), "probabilities"
        elif self.classes and hasattr(self.raw, "decision_function"):
            if self._votes and len(self.classes) > 2:
                raise NoScores(
                    "The model scores pairs of classes. Log it with decision_function_shape='ovr'."
                )
            scores, output = self.raw.decision_function(self.prepare(data)), "logits"
        else:
            raise NoScores(LABELS_ONLY if self.classes else "The model is not a classifier.")
        layer = self._hidden(data) if hidden else None
        return Scored(np.asarray(scores).reshape(len(scores), -1), output, hidden=layer)

    def _hidden(self, data: Any) -> Any:
        """A perceptron's last hidden layer, or what a pipeline's vectoriser makes of text."""
        fitted = getattr(self.raw, "best_estimator_", self.raw)
        *earlier, last = (step for _, step in getattr(fitted, "steps", [("", fitted)]))
        is_perceptron = len(getattr(last, "coefs_", ())) > 1
        parts = fitted.get_params().values() if earlier else ()
        if not is_perceptron and not any(hasattr(part, "build_analyzer") for part in parts):
            return None
        values = self.prepare(data)
        if earlier:
            values = fitted[:-1].transform(values)
        values = values.to_numpy(float) if isinstance(values, pd.DataFrame) else values
        if is_perceptron:
            for weights, biases in zip(last.coefs_[:-1], last.intercepts_, strict=False):
                values = _ACTIVATIONS[last.activation](values @ weights + biases)
        return values

    def corrected_answer(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        if self.predict_name == "predict":
            return self.corrected_labels(data, params, correction)
        if self.predict_name == "predict_log_proba":
            return log_softmax(correction.logits(self.score(data).scores))
        return super().corrected_answer(data, params, correction)

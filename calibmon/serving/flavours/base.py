"""What every adapter offers. By itself it serves custom pyfuncs and plain callables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..answers import LABELS_ONLY, Found, NoScores, correct_answer, find_scores
from ..correction import Array, Correction
from ..mlflow_internals import implementation_of
from ..views import holds_tensors


class BadShape(ValueError):
    """The rows do not have the size that the model takes."""


@dataclass(frozen=True)
class Scored:
    scores: Array  # rows x columns
    output: str | None = None  # "probabilities" or "logits", where the model shows it
    names: list[Any] = field(default_factory=list)  # of the score columns; maybe the classes
    hidden: Array | None = None  # the last hidden layer, where asked for and within reach


def row_count(data: Any) -> int:
    if isinstance(data, dict):
        return row_count(next(iter(data.values())))
    return 1 if isinstance(data, str) else len(data)


def as_array(data: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Array:
    """Flat columns, or one column with a tensor in each cell, as rows of `shape`."""
    if isinstance(data, pd.DataFrame):
        one_tensor = data.shape[1] == 1 and holds_tensors(data.iloc[:, 0])
        data = np.stack(data.iloc[:, 0].to_numpy()) if one_tensor else data.to_numpy(dtype)
    array = np.asarray(data, dtype=dtype)
    if shape is None or min(shape, default=1) < 1:
        return array
    if (given := math.prod(array.shape[1:])) != math.prod(shape):
        raise BadShape(
            f"The model takes {math.prod(shape):,} values a row, in the shape {tuple(shape)}, "
            f"but the rows have {given:,}. Name its input columns in `features`."
        )
    return array.reshape(len(array), *shape)


class Flavour:
    classes: list[Any] | None = None
    feature_names: list[Any] | None = None
    shape: tuple[int, ...] | None = None  # of one row, for a model that takes one tensor
    dtype: Any = None
    is_network = False  # unnormalised scores are then logits, whatever their range

    def __init__(self, model: Any, raw: Any, score_keys: Sequence[str] = ()) -> None:
        self.model, self.raw, self.score_keys = model, raw, tuple(score_keys)
        self.schema = model.metadata.get_input_schema() if hasattr(model, "metadata") else None
        self.tensors = self.schema.inputs if self.schema and self.schema.is_tensor_spec() else []
        if len(self.tensors) == 1:
            self.shape, self.dtype = tuple(self.tensors[0].shape[1:]), self.tensors[0].type
        self.inspect()

    def inspect(self) -> None:
        """Read classes, features and the like off the raw model."""

    def serve_on(self, device: str | None) -> None:
        """Move the model to `device`, or to the one that MLflow would choose."""

    def prepare(self, data: Any) -> Any:
        """Rows in the form that the model takes."""
        if not isinstance(data, pd.DataFrame):
            return data
        if len(self.tensors) > 1 or (self.tensors and self.tensors[0].name in data):
            return {t.name: as_array(data[[t.name]], t.shape[1:], t.type) for t in self.tensors}
        if self.tensors or (
            self.schema is None and data.shape[1] == 1 and holds_tensors(data.iloc[:, 0])
        ):
            array = as_array(data, self.shape, self.dtype)
            return {self.tensors[0].name: array} if self.tensors and self.tensors[0].name else array
        return data

    def score(self, data: Any, hidden: bool = False) -> Scored:
        found = self.find(self.model.predict(self.prepare(data)), data)
        return Scored(found.scores, found.output, found.names)

    def answer(self, data: Any, params: dict[str, Any]) -> Any:
        """What the model itself answers. The caller has enforced the signature."""
        if type(self) is Flavour:  # custom code may rely on all that MLflow does around it
            return self.model.predict(data, params=params or None)
        predict = getattr(implementation_of(self.model), self.predict_name)
        return predict(data, params=params) if params else predict(data)

    @property
    def predict_name(self) -> str:
        return self.model.metadata.flavors["python_function"].get("predict_fn", "predict")

    def corrected_answer(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        answer = self.answer(data, params)
        return correct_answer(answer, self.find(answer, data), correction)

    def corrected_labels(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        """For a model that answers with labels."""
        labels = self.answer(data, params)
        if correction.keeps_classes:
            return labels
        classes = np.array(
            self.classes or range(len(correction.classes)),
            dtype=labels.dtype if labels.dtype.kind != "U" else None,
        )
        return classes[correction.logits(self.score(data).scores).argmax(1)].reshape(labels.shape)

    def find(self, answer: Any, data: Any) -> Found:
        found = find_scores(answer, row_count(data), self.score_keys)
        if found is None:
            raise NoScores(LABELS_ONLY)
        return found

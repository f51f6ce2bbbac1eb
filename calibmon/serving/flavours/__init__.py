"""One small adapter per MLflow flavour."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .base import Flavour
from .boosters import LightGBMBooster, XGBoostBooster
from .estimators import Estimator
from .keras import Keras
from .onnx import Onnx
from .transformers import Transformers


def flavour_of(model: Any, score_keys: Sequence[str] = ()) -> Flavour:
    """The adapter for a loaded pyfunc, or for MLflow's wrapper around a plain callable."""
    flavours = model.metadata.flavors if hasattr(model, "metadata") else {}
    raw = _function_inside(model)
    # Custom pyfuncs, and models served from another environment, have no raw model.
    with suppress(AttributeError, NotImplementedError):
        raw = model.get_raw_model()
    adapter: type[Flavour] = Flavour
    if raw is None:
        pass
    elif "transformers" in flavours:
        adapter = Transformers
    elif "onnx" in flavours:
        adapter = Onnx
    elif type(raw).__name__ == "Booster":
        adapter = XGBoostBooster if "xgboost" in type(raw).__module__ else LightGBMBooster
    elif "keras" in sys.modules and isinstance(raw, sys.modules["keras"].Model):
        adapter = Keras
    elif "torch" in sys.modules and isinstance(raw, sys.modules["torch"].nn.Module):
        from .pytorch import PyTorch

        adapter = PyTorch
    elif flavours.keys() & {"sklearn", "xgboost", "lightgbm", "catboost"}:
        adapter = Estimator
    return adapter(model, raw, score_keys)


def _function_inside(model: Any) -> Any:
    """`mlflow.evaluate` hides a callable, which may be a torch module, in a closure."""
    python_model = getattr(getattr(model, "_model_impl", model), "python_model", None)
    if python_model is None or type(python_model).__name__ != "ModelFromFunction":
        return None
    return inspect.getclosurevars(inspect.unwrap(type(python_model).predict)).nonlocals.get("fn")

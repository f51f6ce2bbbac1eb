"""The private parts of MLflow's loaded models. tests/test_mlflow_internals.py guards each."""

import inspect
from typing import Any


def implementation_of(model: Any) -> Any:
    """Return what a pyfunc calls once it has enforced its signature, or None if it is no pyfunc."""
    return getattr(model, "_model_impl", None)


def function_inside(model: Any) -> Any:
    """Return the callable, maybe a torch module, that `mlflow.evaluate` hid in a closure."""
    python_model = getattr(implementation_of(model) or model, "python_model", None)
    if python_model is None or type(python_model).__name__ != "ModelFromFunction":
        return None
    return inspect.getclosurevars(inspect.unwrap(type(python_model).predict)).nonlocals.get("fn")

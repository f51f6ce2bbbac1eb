"""The private parts of MLflow's loaded models. tests/test_mlflow_internals.py guards each."""

import inspect
from typing import Any


def implementation_of(model: Any) -> Any:
    """Return what a pyfunc calls once it has enforced its signature, or None if it is no pyfunc."""
    return getattr(model, "_model_impl", None)


def function_inside(model: Any) -> Any:
    """Return the callable, maybe a torch module, that `mlflow.evaluate` hid in a closure."""
    python_model = python_model_of(model)
    if python_model is None or type(python_model).__name__ != "ModelFromFunction":
        return None
    return inspect.getclosurevars(inspect.unwrap(type(python_model).predict)).nonlocals.get("fn")


def python_model_of(model: Any) -> Any:
    """Return the user's object in a custom pyfunc, or None."""
    return getattr(implementation_of(model) or model, "python_model", None)


def config_of(model: Any) -> dict[str, Any]:
    """Return the options with which a Transformers pyfunc calls its pipeline."""
    return dict(getattr(implementation_of(model), "model_config", None) or {})


def copy_type_hint_mark(source: Any, target: Any) -> None:
    """MLflow leaves the input of a signature with this mark for the model itself to check."""
    target._is_signature_from_type_hint = source._is_signature_from_type_hint


def parse_request(model: Any, request: str) -> tuple[Any, Any]:
    """Return the rows and parameters that MLflow's scoring server makes of a JSON request."""
    from mlflow.pyfunc.scoring_server import _parse_json_data

    parsed = _parse_json_data(request, model.metadata, model.metadata.get_input_schema())
    return parsed.data, parsed.params

"""The registered model's code.

This folder is copied into every version that calibmon registers. It therefore imports its own
modules relatively, and otherwise only MLflow, NumPy, pandas and the wrapped model's library.
"""

from typing import Any


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    """What MLflow calls to load the version."""
    from .model import CalibratedModel

    return CalibratedModel(path, model_config or {})

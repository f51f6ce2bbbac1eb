"""Calibration and confidence drift of classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calibmon.errors import CalibmonError

if TYPE_CHECKING:
    from calibmon.api import TemperatureFit, assess, fit_temperature
    from calibmon.stats.report import Report

__version__ = "0.1.0"
__all__ = ["CalibmonError", "Report", "TemperatureFit", "assess", "fit_temperature"]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, which `calibmon --help` and MLflow's plugin scan must not pay.
    if name in __all__:
        return getattr(import_module("calibmon.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

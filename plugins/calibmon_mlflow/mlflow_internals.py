"""The private parts of MLflow's evaluation. tests/test_mlflow_internals.py guards each."""

import sys
from types import CodeType
from typing import Any


class Questions:
    """Tells from MLflow's calls of `can_evaluate` whether the user named an evaluator.

    MLflow does not say so. It asks every evaluator once just before running it, and one that it
    came upon by itself once more, earlier.
    """

    def __init__(self) -> None:
        self._askers: list[CodeType] = []

    def record(self) -> None:
        """Note that the caller, a `can_evaluate`, has been called."""
        self._askers.append(sys._getframe(2).f_code)

    @property
    def suggest_a_name(self) -> bool:
        return len(self._askers) < 2

    def prove_a_name(self) -> bool:
        """Check both halves of the rule, so that an MLflow that breaks it registers nothing.

        The caller must be the evaluator's `evaluate`.
        """
        return self._askers == [sys._getframe(2).f_code] and _asks_what_it_comes_upon()


def _asks_what_it_comes_upon() -> bool:
    try:
        from mlflow.models.evaluation import base

        found = base.resolve_evaluators_and_configs(None, None, "classifier")
        (ours,) = (bundle.evaluator for bundle in found if bundle.name == "calibmon")
        return bool(ours.questions._askers)  # type: ignore[attr-defined]
    except Exception:  # Whatever has changed, the count can no longer be trusted.
        return False


def knows_spark(dataset: Any) -> bool:
    """Tell whether PySpark was loaded when MLflow made this data set, so that it may be cut."""
    return getattr(dataset, "_spark_df_type", None) is not None

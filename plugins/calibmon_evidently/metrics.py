"""Each metric reads its columns from the data set's classification definition."""

import math
from typing import Any, ClassVar, Generic, TypeVar

from evidently import BinaryClassification, Dataset
from evidently.core.metric_types import (
    BoundTest,
    SingleValue,
    SingleValueCalculation,
    SingleValueMetric,
)
from evidently.core.report import Context
from evidently.tests import Reference, eq, gte, lte

import calibmon


class CalibrationMetric(SingleValueMetric):
    class Config:
        is_base_type = True

    classification_name: str = "default"

    def _default_tests_with_reference(self, context: Context) -> list[BoundTest[Any]]:
        return [eq(Reference(absolute=0.2)).bind_single(self.get_fingerprint())]


class ExpectedCalibrationError(CalibrationMetric):
    """calibmon's `ece`."""

    bins: int = 12

    def _default_tests(self, context: Context) -> list[BoundTest[Any]]:
        return [lte(0.05).bind_single(self.get_fingerprint())]

    def _default_tests_with_reference(self, context: Context) -> list[BoundTest[Any]]:
        return [eq(Reference(absolute=0.03)).bind_single(self.get_fingerprint())]


class CalibrationSlope(CalibrationMetric):
    """calibmon's `slope`: below 1, the scores are too extreme."""

    def _default_tests(self, context: Context) -> list[BoundTest[Any]]:
        return [test.bind_single(self.get_fingerprint()) for test in (gte(0.8), lte(1.25))]


class CalibrationIntercept(CalibrationMetric):
    """calibmon's `intercept` or, with `in_the_large`, the overall shift."""

    in_the_large: bool = False

    def _default_tests(self, context: Context) -> list[BoundTest[Any]]:
        return [test.bind_single(self.get_fingerprint()) for test in (gte(-0.25), lte(0.25))]


Metric = TypeVar("Metric", bound=CalibrationMetric)


class _Calculation(SingleValueCalculation[Metric], Generic[Metric]):
    name: ClassVar[str]

    def key(self) -> str:
        return self.name

    def display_name(self) -> str:
        return f"Calibration {self.key().replace('_', ' ').replace('ece', 'error (ECE)')}"

    def calculate(
        self, context: Context, current_data: Dataset, reference_data: Dataset | None
    ) -> tuple[SingleValue, SingleValue | None]:
        return self._measure(current_data), None if reference_data is None else self._measure(
            reference_data
        )

    def _measure(self, data: Dataset) -> SingleValue:
        """NaN where the rows cannot define it, which fails every condition."""
        task = data.data_definition.get_classification(self.metric.classification_name)
        if task is None or not task.prediction_probas:
            raise calibmon.CalibmonError(
                "Calibration needs probabilities. Give the DataDefinition a BinaryClassification "
                "or MulticlassClassification with `prediction_probas`."
            )
        frame = data.as_dataframe()
        report = calibmon.assess(
            frame[task.target],
            probabilities=frame[task.prediction_probas],
            positive=task.pos_label if isinstance(task, BinaryClassification) else None,
            bins=getattr(self.metric, "bins", 12),
            resamples=0,
        )
        return self.result(report.metrics.get(self.key(), math.nan))


class ExpectedCalibrationErrorCalculation(_Calculation[ExpectedCalibrationError]):
    name = "ece"


class CalibrationSlopeCalculation(_Calculation[CalibrationSlope]):
    name = "slope"


class CalibrationInterceptCalculation(_Calculation[CalibrationIntercept]):
    def key(self) -> str:
        return "intercept_in_the_large" if self.metric.in_the_large else "intercept"

"""calibmon's calibration metrics as Evidently metrics."""

from calibmon_evidently.metrics import (
    CalibrationIntercept,
    CalibrationSlope,
    ExpectedCalibrationError,
)

__all__ = ["CalibrationIntercept", "CalibrationSlope", "ExpectedCalibrationError"]

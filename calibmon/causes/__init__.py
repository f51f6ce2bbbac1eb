"""This package finds the inputs that changed, and the rows in which calibration is off."""

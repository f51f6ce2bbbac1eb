"""Fit a correction on some rows, and judge it on the others."""

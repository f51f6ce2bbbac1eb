"""The mathematics: torch on rows, NumPy and SciPy on summaries. No I/O and no MLflow."""

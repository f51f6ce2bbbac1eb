"""calibmon as evaluators for `mlflow.evaluate`."""

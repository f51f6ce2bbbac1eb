"""Every read from and write to MLflow."""

"""A logged model and batches of rows -> records of scores."""

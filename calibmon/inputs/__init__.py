"""Files and frames -> batches of typed rows."""

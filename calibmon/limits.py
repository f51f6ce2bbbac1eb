"""Sizes past which calibmon refuses at once, or does less. docs/models-and-files.md states them."""

MAX_CLASSES = 10_000
MAX_COLUMNS = 200_000
MAX_LINE_BYTES = 4 * 2**20
MAX_BINS = 1_000
MAX_RESAMPLES = 100_000
MAX_SLICE_GROUPS = 5_000
# A larger batch on Spark is known only as a whole, since the driver would hold a key a row.
MAX_SPARK_ROWS_KNOWN = 2**24

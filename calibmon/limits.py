"""Sizes past which calibmon refuses at once. docs/models-and-files.md states them."""

MAX_CLASSES = 10_000
MAX_COLUMNS = 200_000
MAX_LINE_BYTES = 4 * 2**20
MAX_BINS = 1_000
MAX_RESAMPLES = 100_000
MAX_SLICE_GROUPS = 5_000

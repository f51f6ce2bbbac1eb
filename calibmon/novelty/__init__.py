"""Building a profile of the reference, and saying why a row is unlike it."""

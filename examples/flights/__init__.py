"""A year of flights from New York, replayed through a monitor day by day."""

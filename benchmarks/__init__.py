"""Measurements of calibmon beside its peers. docs/benchmarks.md holds the figures."""

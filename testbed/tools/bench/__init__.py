"""Benchmarks that the command line and `pytest --benchmark` share."""

"""Curves and grids from files of measured kernel times."""

read_sampler_times = read_tables = None

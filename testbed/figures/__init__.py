"""The report's figures, one call each.

A run may be given as its folder. Where several are taken, they are a list, or a dict by name.
Each call returns a matplotlib `Figure` that shows itself in Jupyter and has `savefig`; pyplot and
its global settings are left alone.
"""

from testbed.figures.distributions import latency
from testbed.figures.over_time import pool, throughput, tiers
from testbed.figures.requests import timelines
from testbed.figures.sampler_speed import samplers
from testbed.figures.summaries import side_by_side, sweep
from testbed.figures.waits import first_token

__all__ = [
    "first_token",
    "latency",
    "pool",
    "samplers",
    "side_by_side",
    "sweep",
    "throughput",
    "tiers",
    "timelines",
]

"""A grid of runs over scenario keys and seeds, locally or on a Dask cluster."""

from testbed.tools.sweep.grid import Sweep

__all__ = ["Sweep"]

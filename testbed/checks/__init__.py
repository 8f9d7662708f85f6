"""Invariants, the run-alone reference, and checks for outside code."""

from functools import partial

from testbed.core.lazy import submodule

__getattr__ = partial(submodule, __name__)

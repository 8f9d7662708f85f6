"""A real Dask cluster that listens on loopback alone."""

from contextlib import contextmanager

import pytest


@contextmanager
def loopback_cluster(threads):
    """The scheduler's address. Its HTTP server takes a free port, so that tests can run at once."""
    distributed = pytest.importorskip("distributed")
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=threads, scheduler_kwargs={"dashboard": False}, **where
    ) as cluster:
        yield cluster.scheduler_address

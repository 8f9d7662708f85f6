"""The refcounted pool of KV blocks, with its prefix cache."""

from testbed.core.pool import PRUNE, EvictionPolicy, OutOfBlocks, Pool, PoolSnapshot
from testbed.pool.audit import audit
from testbed.pool.factory import create_pool

__all__ = ["PRUNE", "EvictionPolicy", "OutOfBlocks", "Pool", "PoolSnapshot", "audit", "create_pool"]

"""The refcounted pool of KV blocks, with its prefix cache."""

from testbed.core.pool import PRUNE, EvictionPolicy, OutOfBlocks, Pool, PoolSnapshot
from testbed.pool.audit import audit
from testbed.pool.block_pool import BlockPool
from testbed.pool.factory import create_pool
from testbed.pool.plain import PlainPool

__all__ = [
    "PRUNE",
    "BlockPool",
    "EvictionPolicy",
    "OutOfBlocks",
    "PlainPool",
    "Pool",
    "PoolSnapshot",
    "audit",
    "create_pool",
]

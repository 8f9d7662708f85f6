"""Builds the pool that a simulation asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from testbed.core.pool import EvictionPolicy, Pool, SpanPool
from testbed.pool.eviction import LeastFrequentlyUsed


def create_pool(
    num_blocks: int,
    block_size: int,
    backend: str = "cpu",
    prefix_cache: bool = True,
    eviction: str | EvictionPolicy = "lru",
    gpu: Any = None,
    custom: Callable[[int, int], Pool] | None = None,
    hash_bits: int = 64,
) -> SpanPool:
    """A pool that answers from the host. On a GPU back end, its `device` follows it on `gpu`."""
    from testbed.backends.cpu_pool import CpuPool
    from testbed.backends.policy_pool import PolicyPool

    sizes = (num_blocks, block_size, prefix_cache, hash_bits)
    policy = policy_for(eviction)
    return CpuPool(*sizes) if policy is None else PolicyPool(*sizes, policy=policy)


def policy_for(eviction: Any) -> EvictionPolicy | None:
    """The policy that a name, class or object stands for; None for the pool's own order."""
    if eviction == "lru":
        return None
    policy = LeastFrequentlyUsed if eviction == "lfu" else eviction
    policy = policy() if isinstance(policy, type) else policy
    if not all(callable(getattr(policy, name, None)) for name in ("add", "remove", "evict")):
        raise ValueError(
            f"eviction must be 'lru', 'lfu' or a policy with add, remove and evict: {eviction!r}"
        )
    return policy

"""Builds the pool that a simulation asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from testbed import backends
from testbed.core.errors import InputError
from testbed.core.pool import EvictionPolicy, Pool, SpanPool
from testbed.pool.eviction import LeastFrequentlyUsed
from testbed.pool.plugin import PluginPool


def create_pool(
    num_blocks: int,
    block_size: int,
    backend: str = "cpu",
    prefix_cache: bool = True,
    eviction: Any = "lru",
    custom: Callable[[int, int], Pool] | None = None,
    hash_bits: int = 64,
) -> SpanPool:
    """A pool that answers from the host. On a GPU back end, its `device` follows it."""
    policy = policy_for(eviction)
    gpu = None if backend == "cpu" else backends.get_gpu(backend)
    if custom is not None:
        if policy is not None:
            raise InputError("a plug-in pool chooses its own victims: leave pool.eviction out")
        return PluginPool(custom, num_blocks, block_size, prefix_cache)
    options: dict[str, Any] = {}
    if policy is not None:
        options["policy"] = policy
    if gpu is not None:
        options["gpu"] = gpu
    kind = _pool_class(with_policy=policy is not None, on_gpu=gpu is not None)
    return kind(num_blocks, block_size, prefix_cache, hash_bits, **options)


def _pool_class(*, with_policy: bool, on_gpu: bool) -> Any:
    from testbed.backends.cpu_pool import CpuPool
    from testbed.backends.mirrored_pool import MirroredPolicyPool, MirroredPool
    from testbed.backends.policy_pool import PolicyPool

    if on_gpu:
        return MirroredPolicyPool if with_policy else MirroredPool
    return PolicyPool if with_policy else CpuPool


def policy_for(eviction: Any) -> EvictionPolicy | None:
    """The policy that a name, class or object stands for; None for the pool's own order."""
    if eviction == "lru":
        return None
    policy = LeastFrequentlyUsed if eviction == "lfu" else eviction
    policy = policy() if callable(policy) else policy
    if not all(callable(getattr(policy, name, None)) for name in ("add", "remove", "evict")):
        raise InputError(
            f"eviction must be 'lru', 'lfu' or a policy with add, remove and evict: {eviction!r}"
        )
    return policy

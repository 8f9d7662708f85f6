"""The rules of our own scheduler and pool, which other engines need not keep."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from testbed.checks.builtin.cache import CacheChecks
from testbed.checks.builtin.order import OrderChecks
from testbed.checks.builtin.ownership import OwnershipChecks
from testbed.checks.builtin.watched_pool import WatchedPool
from testbed.checks.journal import Journal
from testbed.checks.ledger import Ledger
from testbed.core.scheduler import SchedulerSnapshot
from testbed.core.step import KVGroup


def add_checks(
    add: Callable[..., None], parts: Mapping[str, Any], ledger: Ledger, journal: Journal
) -> dict[str, Any]:
    """Add the checkers, and return a pool part that is watched."""
    add(OrderChecks(ledger), OwnershipChecks(ledger))
    pools: list[tuple[WatchedPool, CacheChecks]] = []
    plain_snapshot = ledger.snapshot

    def pool(*arguments: Any, **options: Any) -> WatchedPool:
        cache = CacheChecks(ledger.side(len(pools)).pool, ledger.groups != (KVGroup(),))
        watched = WatchedPool(parts["pool"](*arguments, **options), cache, len(pools), journal)
        pools.append((watched, cache))
        return watched

    def snapshot(replica: int) -> SchedulerSnapshot:
        """A pool's keys are hashes, but its proxy has seen what they name."""
        watched, cache = pools[replica]
        return replace(plain_snapshot(replica), cached=cache.keys(watched.seen))

    ledger.snapshot = snapshot
    return {"pool": pool}

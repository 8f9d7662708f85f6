"""The built-in ways to choose a replica. Ties go to the first."""

from collections.abc import Sequence

from testbed.core.policy import ReplicaView, RequestView


class RoundRobin:
    def __init__(self) -> None:
        self._routed = -1

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        self._routed += 1
        return self._routed % len(replicas)


class LeastLoaded:
    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        return min(range(len(replicas)), key=lambda at: replicas[at].load)


class PrefixAware:
    """The replica that has most of the prompt cached, and among those the least loaded."""

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        ranks = [(-replica.cached_tokens(request), replica.load) for replica in replicas]
        return ranks.index(min(ranks))


class CacheAware:
    """Weighs the share of the prompt that a replica has cached against its load."""

    SEQUENCES_FOR_A_HIT = 8  # how much more load a wholly cached prompt is worth

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        worth = self.SEQUENCES_FOR_A_HIT / request.prompt_len
        costs = [replica.load - worth * replica.cached_tokens(request) for replica in replicas]
        return costs.index(min(costs))


ROUTERS = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "prefix_aware": PrefixAware,
    "cache_aware": CacheAware,
}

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
    """Weighs what a replica has cached of the prompt against its queue and its sequences."""

    HIT_WEIGHT = 16  # a wholly cached prompt is worth this many more sequences of its length

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        def cost(replica: ReplicaView) -> int:
            work = replica.queued_tokens + replica.load * request.prompt_len
            return work - self.HIT_WEIGHT * replica.cached_tokens(request)

        return min(range(len(replicas)), key=lambda at: cost(replicas[at]))


ROUTERS = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "prefix_aware": PrefixAware,
    "cache_aware": CacheAware,
}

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


ROUTERS = {"round_robin": RoundRobin, "least_loaded": LeastLoaded, "prefix_aware": PrefixAware}

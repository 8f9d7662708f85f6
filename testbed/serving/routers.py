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
    """Weighs what a replica has cached of the prompt against the work that it already has."""

    HIT_WEIGHT = 8  # a cached token is worth this many queued ones
    SEQUENCE_WEIGHT = 0.25  # in prompts like this one: most sequences only decode
    # In such prompts too. The replica that was chosen last is probably still in that prefill,
    # which neither its queue nor its load shows.
    RECENCY_WEIGHT = 2

    def __init__(self) -> None:
        self._routed = 0
        self._last_chosen: dict[int, int] = {}

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        oldest_first = sorted(range(len(replicas)), key=lambda at: self._last_chosen.get(at, 0))
        costs = []
        for rank, at in enumerate(oldest_first):
            replica, recency = replicas[at], rank / max(len(replicas) - 1, 1)
            prompts = self.SEQUENCE_WEIGHT * replica.load + self.RECENCY_WEIGHT * recency
            saved = self.HIT_WEIGHT * replica.cached_tokens(request)
            costs.append(replica.queued_tokens + prompts * request.prompt_len - saved)
        chosen = oldest_first[costs.index(min(costs))]
        self._routed += 1
        self._last_chosen[chosen] = self._routed
        return chosen


ROUTERS = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "prefix_aware": PrefixAware,
    "cache_aware": CacheAware,
}

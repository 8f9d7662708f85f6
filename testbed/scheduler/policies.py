"""The built-in queue orders and choices of whom to preempt."""

from collections.abc import Mapping, Sequence

from testbed.core.policy import ReplicaView, RequestView


class FirstComeFirstServed:
    def key(self, request: RequestView) -> int:
        return 0


class Priority:
    def key(self, request: RequestView) -> int:
        return request.priority


class ShortestJobFirst:
    """Fewest tokens left to generate. It takes `max_tokens` for the truth, as an oracle would."""

    def key(self, request: RequestView) -> tuple[int, int]:
        return request.max_tokens - request.output_tokens, request.prompt_len


class LongestPrefixFirst:
    """The most cached tokens, as SGLang's `lpm`."""

    def rank(self, waiting: Sequence[RequestView], replica: ReplicaView) -> list[int]:
        return [-request.cached_tokens for request in waiting]


class FairShare:
    """Start-time fair queueing: tenants that wait get tokens in proportion to their weights."""

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        self.weights = {str(tenant): float(weight) for tenant, weight in (weights or {}).items()}
        if not all(weight > 0 for weight in self.weights.values()):
            raise ValueError("weights must be above 0")
        self.served: dict[str | None, float] = {}
        self.floor = 0.0  # a tenant that was away has saved nothing up

    def rank(self, waiting: Sequence[RequestView], replica: ReplicaView) -> list[float]:
        return [max(self.served.get(request.tenant, 0), self.floor) for request in waiting]

    def admitted(self, request: RequestView) -> None:
        tokens, tenant = request.prompt_len + request.max_tokens, request.tenant
        self.floor = max(self.served.get(tenant, 0), self.floor)
        self.served[tenant] = self.floor + tokens / self.weights.get(tenant or "", 1)


class LastAdmitted:
    def victim(self, running: Sequence[RequestView]) -> int:
        return len(running) - 1


class LowestPriority:
    """The least urgent request, and of those the one admitted last."""

    def victim(self, running: Sequence[RequestView]) -> int:
        return max(range(len(running)), key=lambda at: (running[at].priority, at))


QUEUE_POLICIES = {
    "fcfs": FirstComeFirstServed,
    "priority": Priority,
    "sjf": ShortestJobFirst,
    "longest_prefix": LongestPrefixFirst,
    "fair_share": FairShare,
}
PREEMPTION_POLICIES = {"last_admitted": LastAdmitted, "lowest_priority": LowestPriority}

"""The built-in queue orders and choices of whom to preempt."""

from collections.abc import Sequence

from testbed.core.policy import RequestView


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


class LastAdmitted:
    def victim(self, running: Sequence[RequestView]) -> int:
        return len(running) - 1


class LowestPriority:
    """The least urgent request, and of those the one admitted last."""

    def victim(self, running: Sequence[RequestView]) -> int:
        return max(range(len(running)), key=lambda at: (running[at].priority, at))


QUEUE_POLICIES = {"fcfs": FirstComeFirstServed, "priority": Priority, "sjf": ShortestJobFirst}
PREEMPTION_POLICIES = {"last_admitted": LastAdmitted, "lowest_priority": LowestPriority}

"""The waiting queue: a heap, so that no step pays for its length unless a policy ranks it."""

from heapq import heapify, heappop, heappush
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.policy import QueuePolicy, ReplicaView, RequestView
from testbed.core.pool import SpanPool
from testbed.scheduler.policies import FirstComeFirstServed
from testbed.scheduler.request import WAITING, RequestState


class WaitingQueue:
    def __init__(self, policy: QueuePolicy, pool: SpanPool) -> None:
        self.policy, self.pool = policy, pool
        self.ranks = hasattr(policy, "rank")
        self._keyed = hasattr(policy, "key") and type(policy) is not FirstComeFirstServed
        self._follows_admissions = hasattr(policy, "admitted")
        self.size = 0
        self.tokens = 0  # of all that wait
        self._heap: list[tuple[Any, int]] = []  # (key, ticket); some tickets have left
        self._by_ticket: dict[int, RequestState] = {}
        self._issued = 0

    def push(self, state: RequestState, first: bool = False) -> None:
        """Queue a request behind those with its key, or ahead of them."""
        self._issued += 1
        ticket = -self._issued if first else self._issued
        heappush(self._heap, (self.policy.key(self.view(state)) if self._keyed else 0, ticket))
        self._by_ticket[ticket] = state
        state.status, state.ticket = WAITING, ticket
        self.size += 1
        self.tokens += state.length()

    def head(self) -> RequestState:
        heap = self._heap
        while (state := self._by_ticket.get(heap[0][1])) is None:
            heappop(heap)
        return state

    def best_ranked(self, replica: ReplicaView) -> RequestState:
        waiting = self.in_order()
        ranks = list(self.policy.rank([self.view(state) for state in waiting], replica))
        if len(ranks) != len(waiting):
            detail = f"rank() gave {len(ranks)} values for {len(waiting)} requests"
            raise InvariantError("one_rank_each", detail)
        return waiting[ranks.index(min(ranks))]

    def admit(self, state: RequestState) -> None:
        self.remove(state)
        if self._follows_admissions and not state.cached:
            self.policy.admitted(self.view(state))

    def remove(self, state: RequestState) -> None:
        """Its entry goes when it reaches the head, or when most are like it."""
        del self._by_ticket[state.ticket]
        self.size -= 1
        self.tokens -= state.length()
        if not self.size:
            self._heap.clear()
        elif len(self._heap) > 2 * self.size + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._by_ticket]
            heapify(self._heap)

    def in_order(self) -> list[RequestState]:
        self._heap.sort()  # a sorted list is a heap too, and quick to sort again
        return [self._by_ticket[ticket] for _, ticket in self._heap if ticket in self._by_ticket]

    def view(self, state: RequestState) -> RequestView:
        output = len(state.search.beams[0]) if state.search else state.length() - state.prompt_len
        return RequestView(
            state.request,
            output,
            lambda: self.pool.lookup(state.known_tokens(), state.request.salt),
        )

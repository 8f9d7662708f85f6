"""The running requests: their slots, their order and their tokens."""

from array import array
from collections.abc import Sequence
from struct import Struct

import numpy as np

from testbed.core.plan import Ints
from testbed.core.pool import SpanPool
from testbed.core.step import BeamUpdate, NewRequest
from testbed.core.token_store import TokenStore
from testbed.kv.groups import KVGroups
from testbed.scheduler import rows
from testbed.scheduler.request import RUNNING, RequestState

_STATE = Struct(f"{rows.FIELDS - 1}qQ")  # the last field is the seed


class RunningBatch:
    def __init__(self, pool: SpanPool, num_slots: int, runs_ahead: bool, overlaps: bool) -> None:
        self.pool, self.runs_ahead = pool, runs_ahead
        self.overlaps = overlaps  # a request may leave while a step of its own is in flight
        self.groups = pool if isinstance(pool, KVGroups) else None
        self.num_groups = self.groups.count if self.groups else 1
        self.free_slots = list(range(num_slots - 1, -1, -1))
        self.requests: dict[int, RequestState] = {}  # by open slot
        self.order = array("i")  # the slots that get tokens, by admission
        self.state = np.zeros((num_slots, rows.FIELDS), np.int64)
        self.fields = self.state.data  # the same, with quicker access to single numbers
        self._alone = np.arange(num_slots, dtype=np.int32)[:, None]  # a batch of each slot
        self.tokens = TokenStore(num_slots)
        self.may_stop: set[RequestState] = set()  # those whose tokens can end them early
        self.forking: set[RequestState] = set()  # beam groups, and leaders of samples
        # What the next plan tells the runner.
        self.new: list[NewRequest] = []
        self.beam_updates: list[BeamUpdate] = []

    def blocks_needed(self, tokens: int) -> int:
        """To compute a sequence of so many tokens."""
        if self.groups:
            return self.groups.blocks_needed(tokens)
        return -(-tokens // self.pool.block_size)

    def take_slots(self, state: RequestState, count: int) -> None:
        """The first of them has its table already."""
        state.slots, state.rows = self.free_slots[: -count - 1 : -1], 1
        del self.free_slots[-count:]

    def give_back_slots(self, state: RequestState, keep: int) -> Sequence[int]:
        spare, state.slots = state.slots[keep:], state.slots[:keep]
        self.free_slots += spare
        return spare

    def start(self, state: RequestState, tokens: Ints, computed: int) -> None:
        """Let a request that has a table run, after all the others."""
        slot = state.slots[0]
        self.open(state, slot, tokens, computed)
        self.order.append(slot)
        if state.search or state.siblings:
            self.forking.add(state)
        if not state.search:
            state.tokens = None

    def open(self, state: RequestState, slot: int, tokens: Ints, computed: int) -> None:
        request, handle, prompt_len = state.request, state.handle, state.prompt_len
        sampling, seed, max_len = request.sampling, request.seed, prompt_len + request.max_tokens
        ahead = self.runs_ahead and not (state.search or state.siblings or sampling.embedding)
        limit = rows.ENDLESS if state.search else max_len
        _STATE.pack_into(
            self.fields, slot * _STATE.size,
            computed, 0, limit, 1, handle, ahead, 0, prompt_len, seed,
        )  # fmt: skip
        self.tokens.set(slot, tokens)
        self.requests[slot] = state
        state.status, state.admitted_len = RUNNING, len(tokens)
        if not sampling.plain:
            self.may_stop.add(state)
        self.new.append(
            NewRequest(
                slot, tokens, prompt_len, max_len, computed, sampling, seed, handle, state.cached
            )
        )

    def forked(self, leader: RequestState, children: Sequence[RequestState]) -> None:
        """The children have their tables, and run right after the leader."""
        at = self.order.index(leader.slots[0]) + 1
        self.order[at:at] = array("i", [child.slots[0] for child in children])
        for child in children:
            child.rows = 1
        self.forking.discard(leader)
        self.state[leader.slots[0], rows.RUNS_AHEAD] = self.runs_ahead

    def set_beams(self, state: RequestState, count: int) -> None:
        """A beam group now runs in the first `count` of its slots."""
        first, slots = state.slots[0], state.slots[:count]
        if count != state.rows:
            at = self.order.index(first)
            self.order[at : at + state.rows] = array("i", slots)
            self.requests.update(dict.fromkeys(slots, state))
            self.state[slots] = self.state[first]
            state.rows = count
        self.state[first, rows.WIDTH] = count

    def update_beams(self, update: BeamUpdate) -> None:
        moves = zip(update.slots.tolist(), update.parents.tolist(), strict=True)
        for slot, tokens in [(s, self.tokens.get(p).copy()) for s, p in moves if s != p]:
            self.tokens.set(slot, tokens)
        self.tokens.append_each(update.slots, update.tokens)
        self.beam_updates.append(update)

    def running(self) -> list[RequestState]:
        return list(dict.fromkeys(self.requests[slot] for slot in self.order))

    def known(self, state: RequestState) -> Ints:
        """A view of the prompt and the output so far."""
        return self.tokens.get(state.slots[0])

    def computed(self, state: RequestState) -> int:
        return self.fields[state.slots[0], rows.COMPUTED]

    def written(self, state: RequestState) -> int:
        """How many of its tokens but the last have KV from steps that have ended."""
        known = len(self.known(state))
        if self.overlaps and known == state.admitted_len:  # any of them may be in flight
            return 0
        # A search's beams are of no use to another request.
        return min(self.computed(state), (state.prompt_len if state.search else known) - 1)

    def free(self, state: RequestState) -> None:
        """Give back a request's blocks and slots."""
        tables = state.slots[: state.rows]
        if state.status is RUNNING:
            for slot in tables:
                self.order.remove(slot)
            for slot in state.slots:
                self.requests.pop(slot, None)
                self.fields[slot, rows.HANDLE] = -1
            self.may_stop.discard(state)
            self.forking.discard(state)
            if self.new:
                self.new = [new for new in self.new if new.handle != state.handle]
        if tables:
            self.pool.release(
                self._alone[tables[0]] if state.rows == 1 else np.array(tables, np.int32)
            )
        self.free_slots += state.slots
        state.slots, state.rows = (), 0

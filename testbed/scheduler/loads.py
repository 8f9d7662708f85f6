"""Requests whose KV comes from a tier or a prefill replica. They wait without stalling others."""

from collections.abc import Callable, Iterator

import numpy as np

from testbed.core.outputs import Handoff, Transfer
from testbed.core.plan import Ints
from testbed.kv.connector import Load
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.request import WAITING_FOR_KV, RequestState


class Loads:
    def __init__(self, lifecycle: Lifecycle, fits_decode_side: Callable[[int], bool]) -> None:
        self.lifecycle, self.batch, self.pool = lifecycle, lifecycle.batch, lifecycle.pool
        self.connector, self.probe = lifecycle.connector, lifecycle.probe
        self.fits_decode_side = fits_decode_side  # by a sequence's length
        self.behind_step: list[Transfer] = []  # into blocks that a step in flight may touch

    def start(self, state: RequestState, width: int, tokens: Ints, in_flight: int) -> bool:
        """If KV for a waiting request lies elsewhere, admit it to wait for that."""
        connector, pool, salt = self.connector, self.pool, state.request.salt
        remote = state.request.output is not None and not state.cached
        if not remote and (
            not connector.tiers
            or state.load_failed
            or connector.matched_tokens(tokens, salt) <= pool.lookup(tokens, salt)
        ):
            return False
        slot = self.batch.free_slots[-1]
        hit = pool.match(slot, tokens, salt)
        load: Load | None
        if remote:
            load = connector.receive(state.handle, slot, len(tokens) - 1, hit)
        elif (load := connector.load(state.handle, slot, tokens, salt, hit)) is None:
            pool.release(np.array([slot], np.int32))
            return False
        self.lifecycle.admit(state, width, (hit, *load.by_tier))
        state.status = WAITING_FOR_KV
        self.behind_step += load.transfers
        if in_flight:
            self.probe.count("load_behind_step")
        else:
            self.send()
        return True

    def send(self) -> None:
        """Start the loads that are queued, but not for a request that has ended meanwhile."""
        lifecycle, queued, self.behind_step = self.lifecycle, self.behind_step, []
        for transfer in queued:
            if transfer.handle in lifecycle.requests:
                lifecycle.outputs.transfers = [*lifecycle.outputs.transfers, transfer]
            else:
                self.probe.count("load_cancelled")
                self.connector.transfer_done(transfer, ok=False)

    def transfer_done(self, transfer: Transfer, ok: bool) -> None:
        lifecycle = self.lifecycle
        load = self.connector.transfer_done(transfer, ok)
        state = lifecycle.requests.get(transfer.handle)
        if load is None or state is None or (state in lifecycle.aborted and not state.siblings):
            return
        if not load.failed:
            tokens = state.known_tokens()
            slots, counts = np.array([state.slots[:1], [load.end - load.start]], np.int32)
            self.pool.insert(slots, counts, tokens[load.start : load.end])
            self.batch.start(state, tokens, load.end)
        elif load.by_tier:  # it recomputes; for a failed handoff, the front end sends an abort
            lifecycle.free(state)
            state.load_failed = True
            if len(state.cached) > 1 and state.length() == state.prompt_len:
                state.cached = ()  # its hits are those of the next admission
            lifecycle.queue.push(state, first=True)

    def prefilled(self) -> Iterator[RequestState]:
        """Those that have a token, the KV of all before it, and room in a decode replica's pool."""
        for state in self.batch.running():
            known = len(self.batch.known(state))
            fits = self.fits_decode_side(known)
            if fits and state.prompt_len <= self.batch.computed(state) == known - 1:
                yield state

    def hand_over(self) -> Handoff | None:
        if (state := next(self.prefilled(), None)) is None:
            return None
        tables = self.connector.hold_for_handoff(state.handle, state.slots[0])
        handoff = Handoff(state.handle, self.batch.known(state)[state.prompt_len :].copy(), tables)
        self.lifecycle.forget(state)
        return handoff

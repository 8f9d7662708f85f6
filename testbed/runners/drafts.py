"""Proposers of draft tokens. A row keeps the drafts that equal what it draws at their places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernels_numba.cpu.jit import jit
from testbed.backends.cpu_model import layout, proposers
from testbed.core.acceptance import right_drafts
from testbed.core.plan import Ints
from testbed.core.step import Speculation
from testbed.runners.staging import StagedBatch
from testbed.runners.states import RequestStates


class SeededProposer:
    """Each draft is right with a given chance, if those before it were."""

    def __init__(self, states: RequestStates, speculation: Speculation) -> None:
        self._states, self.places = states, speculation.draft_tokens + 1
        self._acceptance = np.array(speculation.acceptance or (), np.float64)

    def stage(self, batch: StagedBatch) -> None:
        batch.drafts = np.empty((batch.lines, len(batch.rows)), np.int32)
        _fill_seeded_drafts(batch.rows, self._acceptance, batch.drafts)

    def propose(self, slots: Ints) -> Ints:
        """How many drafts each slot has for its next step."""
        return np.full(len(slots), self.places - 1, np.int32)

    def forget(self, slot: int) -> None:
        """Its drafts depend on no earlier step."""

    def spell_out(self, batch: StagedBatch, foresee: Callable[[int, int], int]) -> None:
        """Put each row's drafts after its history, for a model that computes them all at once.

        `foresee(slot, place)` gives the right token. One that is known to be wrong is token 0.
        """
        for i, (slot, count) in enumerate(batch.rows[["slot", "drafts"]][: batch.live].tolist()):
            tokens = self._states.tokens(slot, count)
            for place, draft in enumerate(batch.drafts[:count, i].tolist()):
                if draft == layout.RIGHT_DRAFT:
                    draft = foresee(slot, place)
                    batch.drafts[place, i] = draft if draft >= 0 else layout.WRONG_DRAFT
                tokens[place - count] = max(draft, 0)


@jit(_nrt=False, nogil=False)
def _fill_seeded_drafts(rows: Any, acceptance: Any, drafts: Any) -> None:
    most = len(acceptance)
    for i in range(len(rows)):
        position, count = rows[i].position, rows[i].drafts
        for first in range(0, len(drafts), most + 1):
            right = right_drafts(rows[i].seed, position, count, acceptance)
            for place in range(most + 1):
                draft = layout.RIGHT_DRAFT if place < right else layout.WRONG_DRAFT
                drafts[first + place, i] = draft if place < count else layout.NO_DRAFT
            position, count = position + right + 1, most


class NgramProposer(SeededProposer):
    """Prompt lookup: the drafts are what followed the sequence's last tokens before."""

    def __init__(self, states: RequestStates, speculation: Speculation) -> None:
        super().__init__(states, speculation)
        shape = len(states.records), speculation.draft_tokens
        self._proposals = np.full(shape, layout.WRONG_DRAFT, np.int32)

    def stage(self, batch: StagedBatch) -> None:
        batch.drafts = np.empty((batch.lines, len(batch.rows)), np.int32)
        batch.missing_drafts = np.zeros((batch.lines // self.places, batch.live), np.int32)
        _fill_proposed_drafts(batch.rows, self._proposals, batch.drafts)

    def propose(self, slots: Ints) -> Ints:
        history, counts = self._states.history, np.empty(len(slots), np.int32)
        proposers.propose_ngrams(slots, history.data, history.extents, self._proposals, counts)
        return counts

    def forget(self, slot: int) -> None:
        self._proposals[slot] = layout.WRONG_DRAFT


@jit(_nrt=False, nogil=False)
def _fill_proposed_drafts(rows: Any, proposals: Any, drafts: Any) -> None:
    """Those of the first step. The model's loop looks up the others."""
    for i in range(len(rows)):
        for place in range(proposals.shape[1] + 1):
            scheduled = place < rows[i].drafts
            drafts[place, i] = proposals[rows[i].slot, place] if scheduled else layout.NO_DRAFT

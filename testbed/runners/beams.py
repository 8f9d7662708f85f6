"""Beam candidates: log_softmax, then bias, penalties and bans, then the beam's score."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from testbed.backends.cpu_model import log_softmax
from testbed.core.plan import BeamGroup, Candidates, Floats, Ints, Sampler
from testbed.runners.sampler import edit_arguments
from testbed.runners.states import RequestStates
from testbed.sampling.arrays import HOST, to_numpy
from testbed.sampling.reference import edit
from testbed.sampling.validation import MAX_TOP_LOGPROBS, checked_call

Rank = Callable[[Ints, Floats, Ints, Floats, int], tuple[Floats, Ints]]


class BeamRanker:
    def __init__(
        self, states: RequestStates, sampler: Sampler, rank: Rank, *, edits: bool = True
    ) -> None:
        self._states, self._sampler, self._rank, self._edits = states, sampler, rank, edits

    def rank(
        self, logits: Any, groups: Sequence[BeamGroup], source_of: Mapping[int, int]
    ) -> list[Candidates]:
        slots = np.concatenate([group.slots for group in groups]).tolist()
        sources = np.array([source_of[slot] for slot in slots], np.int32)
        keep = max(group.keep for group in groups)
        width = min(keep, logits.shape[1])
        listed = min(width, MAX_TOP_LOGPROBS)
        best = self._sampler(
            logits, temperature=0.0, seed=0, indices=sources, logprobs="raw", top_logprobs=listed
        )
        ok, tokens, logprobs = map(to_numpy, (best.ok, best.top_tokens, best.top_logprobs))
        if listed < width:
            tokens, logprobs = (np.resize(part, (len(slots), width)) for part in (tokens, logprobs))
        for i, slot in enumerate(slots):
            edited = self._edits and self._states.sampling[slot].edits_logits
            if (edited or listed < width) and ok[i]:
                row = log_softmax(to_numpy(logits[int(sources[i])]))
                row = self._edited(row, slot) if edited else row
                if not row.max() < np.inf:  # a penalty overflowed
                    ok[i] = False
                    continue
                tokens[i] = _best_tokens(row, width)
                logprobs[i] = row[tokens[i]]

        bounds = np.cumsum([0, *(len(group.slots) for group in groups)], dtype=np.int32)
        so_far = np.concatenate([group.scores for group in groups], dtype=np.float32)
        scores, picks = self._rank(bounds, so_far, tokens, logprobs, keep)
        beams, chosen = picks // width - bounds[:-1, None], tokens.reshape(-1)[picks]
        found = (picks >= 0).sum(axis=1) * np.logical_and.reduceat(ok, bounds[:-1])
        counts = np.minimum(found, [group.keep for group in groups]).tolist()
        return [
            Candidates(scores[g, :n], beams[g, :n], chosen[g, :n]) for g, n in enumerate(counts)
        ]

    def _edited(self, row: Floats, slot: int) -> Floats:
        """As in transformers, edits apply to logprobs, which are not normalised again."""
        arguments = edit_arguments(self._states, [slot], [self._states.sampling[slot]])
        edits = checked_call(row[None], arguments, HOST).edits
        return row if edits is None else edit(row, edits, 0)


def _best_tokens(row: Floats, count: int) -> Ints:
    contenders = np.flatnonzero(row >= np.partition(row, -count)[-count])
    return contenders[np.argsort(-row[contenders], kind="stable")[:count]].astype(np.int32)

"""The runner of the `lengths` model, which has no KV and so is the same on every back end."""

from __future__ import annotations

from typing import Any

import numpy as np

from testbed.backends.cpu_model import commit_tokens, run_lengths
from testbed.core.plan import (
    FAILED,
    NO_TOKEN,
    Details,
    Ints,
    Lane,
    Logprobs,
    Output,
    Sequences,
    Span,
)
from testbed.models.lengths import LengthsModel
from testbed.runners.beams import BeamRanker
from testbed.runners.lanes import HostLane
from testbed.runners.paged import commit_forks


class LengthsRunner:
    multi_step = True

    def __init__(self, model: LengthsModel, sequences: Sequences, ranker: BeamRanker) -> None:
        self._model, self._sequences, self._ranker = model, sequences, ranker
        self._vocab = model.vocab_size
        self._last = np.empty((0, 0), np.int32)

    def run(self, span: Span) -> Output:
        sequences, slots = self._sequences, span.slots
        if not (span.forks or span.poisoned or span.forced):
            self._last = out = np.empty((span.steps, len(slots)), np.int32)
            if run_lengths(
                slots, span.counts, sequences.records, sequences.tokens, self._vocab, out
            ):
                return Output(out)
        output = self._step(span)
        self._last = output.tokens
        return output

    def verify(self, slot: int) -> None:
        """There is no KV to be wrong."""

    def copy_blocks(self, sources: Ints, targets: Ints, origin: Any = None) -> None:
        """There is no KV to copy."""

    def lane(self) -> Lane:
        return HostLane(lambda: self._last)

    def _step(self, span: Span) -> Output:
        if span.steps != 1:
            raise ValueError("this span must be a single step")
        sequences, details = self._sequences, Details()
        slots = [*span.slots.tolist(), *(child for child, _ in span.forks)]
        counts = [*span.counts.tolist(), *(0 for _ in span.forks)]
        tokens = np.full((1, len(slots)), NO_TOKEN, np.int32)
        for column, (slot, count) in enumerate(zip(slots, counts, strict=True)):
            sampling, record = sequences.sampling[slot], sequences.records[slot]
            if record["computed"] + count < record["length"] or sampling.beam:
                continue
            if sampling.embedding:
                details.embeddings[slot] = self._model.embedding(sequences.known(slot))
                continue
            position = int(record["length"] - record["prompt_len"])
            token = int(self._model.tokens(record["seed"], 1, position)[0])
            token = (span.forced or {}).get(slot, token)
            tokens[0, column] = FAILED if slot in span.poisoned else token
            if sampling.logprobs or sampling.top_logprobs:
                top = min(sampling.top_logprobs, 1)  # the stand-in token is certain
                details.logprobs[slot] = Logprobs(0.0, (token,) * top, (0.0,) * top)
        if span.beams:
            beams = [slot for group in span.beams for slot in group.slots.tolist()]
            logits = np.stack([self._model.logits(sequences.known(slot)) for slot in beams])
            logits[np.isin(beams, list(span.poisoned))] = np.nan
            source_of = {slot: row for row, slot in enumerate(beams)}
            details.candidates = self._ranker.rank(logits, span.beams, source_of)
        commit_tokens(span.slots, span.counts, sequences.records, sequences.tokens, tokens)
        commit_forks(span, sequences, tokens)
        return Output(tokens, details)

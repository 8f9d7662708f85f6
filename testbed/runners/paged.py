"""The runner of the models that keep KV in the pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.backends.cpu_model import commit_tokens
from testbed.core.batch import Batch, PagedModel
from testbed.core.plan import (
    FAILED,
    NO_TOKEN,
    Details,
    Ints,
    Lane,
    Output,
    Sequences,
    Span,
    WrongKvError,
)
from testbed.core.pool import SpanPool
from testbed.runners.beams import BeamRanker
from testbed.runners.drawing import Drawer
from testbed.runners.lanes import HostLane
from testbed.runners.staging import StagedBatch


class PagedRunner:
    """Takes one step through the model and a sampler, or hands a plain span whole to `loop`."""

    def __init__(
        self,
        model: PagedModel,
        sequences: Sequences,
        pool: SpanPool,
        batch: StagedBatch,
        drawer: Drawer,
        ranker: BeamRanker,
        loop: Callable[[Batch, int], Ints] | None,
        permute_logits: bool,
    ) -> None:
        self.model = model
        self.multi_step = loop is not None
        self._sequences, self._pool, self._batch = sequences, pool, batch
        self._drawer, self._ranker, self._loop = drawer, ranker, loop
        self._permute_logits = permute_logits
        self._last = np.empty((0, 0), np.int32)
        self._looped = False

    def run(self, span: Span) -> Output:
        batch, sequences, slots, counts = self._batch, self._sequences, span.slots, span.counts
        if self._permute_logits:
            batch.stage(slots[::-1].copy(), counts[::-1].copy())
        else:
            batch.stage(slots, counts)
        if self._loop and batch.plain and not (span.forks or span.poisoned or span.forced):
            tokens = self._loop(batch, span.steps)
            if batch.padded:
                tokens = tokens[:, : len(slots)].copy()
            commit_tokens(slots, counts, sequences.records, sequences.tokens, tokens)
            output, self._looped = Output(tokens), True
        else:
            output, self._looped = self._step(span), False
        if batch.unverified:
            self._verify(slots[sequences.unverified[slots]].tolist())
            sequences.unverified[slots] = False
        self._last = output.tokens
        return output

    def verify(self, slot: int) -> None:
        self._verify([slot])

    def copy_blocks(self, sources: Ints, targets: Ints, origin: Any = None) -> None:
        if len(sources) != len(targets):
            raise ValueError(f"{len(sources)} blocks cannot be copied to {len(targets)}")
        if len(sources):
            self.model.copy_blocks(
                np.ascontiguousarray(sources, np.int32),
                np.ascontiguousarray(targets, np.int32),
                (origin or self).model,
            )

    def lane(self) -> Lane:
        host = HostLane(lambda: self._last)
        on_device = getattr(self.model, "lane", None)
        return on_device(host, lambda: self._looped) if on_device else host

    def _step(self, span: Span) -> Output:
        if span.steps != 1:
            raise ValueError("this span must be a single step")
        sequences, rows, live = self._sequences, self._batch.rows, len(span.slots)
        source_of = dict(zip(rows["slot"][:live].tolist(), range(live), strict=True))
        for slot in span.poisoned:
            if slot in source_of:
                rows["poisoned"][source_of[slot]] = True
        ready = rows["samples"][:live].tolist()
        logits = self.model.forward(self._batch)

        details, drawing = Details(), []
        owners = [*((slot, slot) for slot in span.slots.tolist()), *span.forks]
        for column, (slot, parent) in enumerate(owners):
            source, sampling = source_of[parent], sequences.sampling[slot]
            if not ready[source] or sampling.beam:
                continue
            if sampling.embedding:
                details.embeddings[slot] = self.model.embedding(source)
            else:
                drawing.append((column, slot, source))
        tokens = np.full((1, len(owners)), NO_TOKEN, np.int32)
        if drawing:
            columns, slots, sources = np.array(drawing, np.int32).T
            forced = span.forced or {}
            tokens[0, columns] = self._drawer.draw(logits, slots, sources, forced, details.logprobs)
        if span.beams:
            details.candidates = self._ranker.rank(logits, span.beams, source_of)
        commit_tokens(span.slots, span.counts, sequences.records, sequences.tokens, tokens)
        commit_forks(span, sequences, tokens)
        return Output(tokens, details)

    def _verify(self, slots: list[int]) -> None:
        tokens, computed = self._sequences.tokens, self._sequences.computed
        wrong = self.model.first_wrong(slots, [tokens[slot, : computed[slot]] for slot in slots])
        if wrong:
            slot, position = wrong
            table, index = self._pool.table(slot), position // self._pool.block_size
            raise WrongKvError(slot, position, int(table[index]) if index < len(table) else -1)


def commit_forks(span: Span, sequences: Sequences, tokens: Ints) -> None:
    """Append the forks' tokens. A fork has no logits of its own to poison, so it just fails."""
    for column, (child, _) in enumerate(span.forks, len(span.slots)):
        if child in span.poisoned:
            tokens[0, column] = FAILED
        if tokens[0, column] >= 0:
            sequences.append(np.array([child]), tokens[:, column])

"""The model kernels on the CPU, and the host's share of a span on every back end."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernels_numba.cpu import model as kernels
from kernels_numba.cpu.beams import fill_logprobs, select_candidates
from kernels_numba.cpu.decode_loop import run_steps
from kernels_numba.cpu.sampling import new_scratch
from kernels_numba.cpu.spans import commit_tokens, run_lengths, stage_rows
from testbed.core.batch import EMBEDDING_SIZE, Batch, LogitShape
from testbed.core.errors import InputError
from testbed.core.plan import Floats, Ints
from testbed.core.pool import SpanPool

__all__ = [
    "CpuKv",
    "CpuModel",
    "commit_tokens",
    "log_softmax",
    "rank_beams",
    "run_lengths",
    "stage_rows",
]


class CpuKv:
    """A hash of the prefix in each token slot of a pool."""

    def __init__(self, pool: SpanPool) -> None:
        self._pool = pool
        self.kv = np.zeros(pool.num_blocks * pool.block_size + 1, np.uint32)

    def cache(self) -> tuple[Any, ...]:
        pool = self._pool
        return self.kv, pool.tables, pool.starts, pool.block_size

    def write(self, batch: Batch) -> None:
        kernels.prefill(self.cache(), batch.rows, batch.chunks)

    def first_wrong(self, slots: list[int], tokens: list[Ints]) -> tuple[int, int] | None:
        cache = self.cache()
        for slot, known in zip(slots, tokens, strict=True):
            position = kernels.first_wrong(cache, slot, known)
            if position >= 0:
                return slot, position
        return None

    def copy_blocks(self, sources: Ints, targets: Ints, origin: CpuKv) -> None:
        kernels.copy_blocks(origin.kv, self.kv, self._pool.block_size, sources, targets)


class CpuModel(CpuKv):
    """The synthetic model."""

    def __init__(self, shape: LogitShape, pool: SpanPool) -> None:
        super().__init__(pool)
        self._vocab, self._end_token, self._end_threshold = shape
        self._logits = np.empty((1, self._vocab), np.float32)
        self._row = np.empty(self._vocab, np.float32)
        self._scratch = new_scratch(self._vocab)

    def forward(self, batch: Batch) -> Floats:
        if len(batch.rows) > len(self._logits):
            try:
                self._logits = np.empty((len(batch.rows), self._vocab), np.float32)
            except MemoryError as error:
                raise InputError(
                    f"{len(batch.rows)} rows of {self._vocab} logits do not fit in memory: "
                    "lower vocab_size, max_num_seqs or graph_sizes"
                ) from error
        logits = self._logits[: len(batch.rows)]
        self.write(batch)
        kernels.fill_logits(self.cache(), batch.rows, self._end_token, self._end_threshold, logits)
        return logits

    def embedding(self, row: int) -> Floats:
        return self._logits[row, :EMBEDDING_SIZE].copy()

    def run_steps(self, batch: Batch, steps: int) -> Ints:
        out = np.empty((steps, len(batch.rows)), np.int32)
        run_steps(
            self.cache(),
            batch.rows,
            batch.chunks,
            self._end_token,
            self._end_threshold,
            self._row,
            self._scratch,
            out,
        )
        return out


def rank_beams(
    bounds: Ints, beam_scores: Floats, tokens: Ints, logprobs: Floats, keep: int
) -> tuple[Floats, Ints]:
    """Each group's best `keep` scores, and their flat indices in `tokens` or -1."""
    scores = np.empty((len(bounds) - 1, keep), np.float32)
    picks = np.empty(scores.shape, np.int32)
    select_candidates(bounds, beam_scores, tokens, logprobs, scores, picks)
    return scores, picks


def log_softmax(logits: Floats) -> Floats:
    out = np.empty(len(logits), np.float32)
    fill_logprobs(np.ascontiguousarray(logits), new_scratch(len(logits)), out)
    return out

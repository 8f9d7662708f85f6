"""The model kernels on the CPU, and the host's share of a plan on every back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_numba import batch_layout as layout
from kernels_numba.cpu import model as kernels
from kernels_numba.cpu import proposers, spans
from kernels_numba.cpu.beams import fill_logprobs, select_candidates
from kernels_numba.cpu.decode_loop import run_steps
from kernels_numba.cpu.lanes import WIDTH
from kernels_numba.cpu.sampling import new_scratch
from testbed.core.batch import EMBEDDING_SIZE, Batch, LogitShape
from testbed.core.errors import InputError
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints
from testbed.core.step import BlockTables, KVGroup

__all__ = [
    "CpuKv",
    "CpuModel",
    "blank_logprobs",
    "layout",
    "log_softmax",
    "proposers",
    "rank_beams",
    "spans",
]

_NO_CHECKSUMS = np.zeros(0, np.int32)


def blank_logprobs(lines: int, columns: int, top: int) -> StepLogprobs:
    shape = lines, columns, top
    tokens, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    if top:
        tokens[:], values[:] = -1, -np.inf
    return StepLogprobs(np.zeros((lines, columns), np.float32), tokens, values)


class CpuKv:
    """A hash of the prefix in each token slot of a pool."""

    def __init__(self, groups: Sequence[KVGroup], num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.groups = np.array([(g.window, g.block_size or block_size) for g in groups], np.int64)
        self.has_windows = any(group.window for group in groups)
        self.kv = np.zeros(num_blocks * block_size + 1, np.uint32)
        self.blocks = self.kv[:-1].reshape(num_blocks, block_size)

    def cache(self, tables: BlockTables) -> tuple[Any, ...]:
        return self.kv, tables.tables, tables.starts, self.block_size, self.groups

    def write(self, batch: Batch) -> None:
        kernels.prefill(self.cache(batch.tables), batch.rows, batch.chunks)

    def read_chunk_windows(self, batch: Batch) -> None:
        if self.has_windows and len(batch.chunks):
            kernels.read_chunk_windows(self.cache(batch.tables), batch.rows)

    def check(self, batch: Batch, checksums: Ints = _NO_CHECKSUMS) -> tuple[int, int, int] | None:
        cache, (states, history, extents, _, _) = self.cache(batch.tables), batch.stores
        wrong = kernels.check_rows(
            cache, batch.rows, batch.live, states, history, extents, checksums
        )
        return wrong if wrong[0] >= 0 else None

    def copy_blocks(self, pairs: Ints) -> None:
        self.blocks[pairs[:, 1]] = self.blocks[pairs[:, 0]]

    def read_blocks(self, blocks: Ints) -> NDArray[np.uint32]:
        return self.blocks[blocks]

    def write_blocks(self, blocks: Ints, kv: NDArray[np.uint32]) -> None:
        self.blocks[blocks] = kv


class CpuModel(CpuKv):
    """The synthetic model."""

    def __init__(self, shape: LogitShape, *sizes: Any) -> None:
        super().__init__(*sizes)
        self._vocab, self._end = shape.vocab, (shape.end_token, shape.end_threshold)
        self._shape, self._padded_vocab = tuple(shape), -(-shape.vocab // WIDTH) * WIDTH
        self._logits, self._two_rows = _matrix(0, self._vocab), _matrix(2, self._padded_vocab)
        self._marks = _matrix(0, self._padded_vocab)  # by slot, for penalties
        self._scratch = new_scratch(self._vocab)
        self._no_logprobs = tuple(blank_logprobs(1, 1, 0))

    def run(self, batch: Batch) -> tuple[Ints, StepLogprobs | None]:
        out, logprobs = np.empty((batch.lines, batch.columns), np.int32), None
        if batch.flags & layout.LOGPROBS:
            logprobs = blank_logprobs(batch.lines, batch.columns, batch.top_logprobs)
        if batch.flags & layout.PENALTIES and len(self._marks) < len(batch.stores[0]):
            self._cover_marks(batch)
        self.read_chunk_windows(batch)
        lines = run_steps(
            self.cache(batch.tables), batch.rows, batch.chunks, batch.drafts, batch.missing_drafts,
            batch.places, batch.stores, self._marks, self._shape, self._two_rows, self._scratch,
            out, self._no_logprobs if logprobs is None else tuple(logprobs),
        )  # fmt: skip
        return out[:lines], logprobs

    def logits(self, batch: Batch, wanted: Sequence[int]) -> Floats:
        if len(batch.rows) > len(self._logits):
            self._logits = _matrix(len(batch.rows), self._vocab)
        logits = self._logits[: len(batch.rows)]
        kernels.fill_logits(batch.rows, np.array(wanted, np.int64), *self._end, logits)
        return logits

    def embedding(self, batch: Batch, row: int) -> Floats:
        return self._logits[row, :EMBEDDING_SIZE].copy()

    def _cover_marks(self, batch: Batch) -> None:
        states, highest = batch.stores[0], int(batch.rows["slot"].max())
        if highest >= len(self._marks):
            slots = min(max(2 * highest + 2, 2**22 // self._vocab), len(states))
            self._marks, states["counted"] = _matrix(slots, self._padded_vocab), 0


def _matrix(rows: int, vocab: int) -> Floats:
    try:
        return np.zeros((rows, vocab), np.float32)
    except MemoryError as error:
        raise InputError(
            f"{rows} rows of {vocab} logits do not fit in memory: "
            "lower vocab_size, max_num_seqs or graph_sizes"
        ) from error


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

"""What every built-in pool keeps on the host: its arrays, its salts and the words for a status."""

from __future__ import annotations

import numpy as np

from kernels_numba import pool_layout as layout
from kernels_numba.cpu import prefix
from kernels_numba.cpu.pool_state import State
from testbed.core.pool import Int32s, Int64s, OutOfBlocks, PoolSnapshot

FIRST_SEQS = 64
FIRST_ARENA = 4096

_MISUSES = {
    layout.NOT_OPEN: "sequence {} is not open: it was never made, or has been released",
    layout.ALREADY_OPEN: "sequence {} is already open: release it first",
    layout.LISTED_TWICE: "sequence {} is listed twice",
    layout.NEGATIVE: "sequences and counts cannot be negative, got {}",
    layout.UNKNOWN_BLOCK: "block {} is not in this pool",
    layout.NOT_HELD: "block {} is released more often than it is held",
    layout.FREE_BLOCK: "block {} is free and not cached, so it cannot be held",
    layout.NO_ROOM: "sequence {} has no room for these tokens: extend it first",
    layout.CANNOT_TRUNCATE: (
        "sequence {} cannot be truncated there: the length must lie between its named tokens and "
        "its present length, and not in a block that is null, cached or shared"
    ),
    layout.WRONG_SHAPE: "an array has the wrong size: expected {}",
}


def error_for(status: int, detail: int) -> Exception:
    if status == layout.SHORT:
        return OutOfBlocks(detail)
    return ValueError(_MISUSES[status].format(detail))


def new_state(num_blocks: int, block_size: int, prefix_cache: bool, hash_bits: int) -> State:
    counters = np.zeros(layout.COUNTERS, np.int64)
    counters[layout.BLOCK_SIZE], counters[layout.BLANKS] = block_size, num_blocks
    blocks = np.zeros((layout.BLOCK_ROWS, num_blocks), np.int32)
    blocks[layout.STACK] = np.arange(num_blocks - 1, -1, -1, dtype=np.int32)
    cached = num_blocks if prefix_cache else 0
    entries = np.zeros((cached + 1, prefix.ENTRY_FIELDS), np.int64)
    entries[prefix.HEADER, prefix.HASH] = (1 << min(hash_bits, 63)) - 1
    return State(
        counters,
        blocks,
        queue=np.zeros(2 * num_blocks, np.int32),
        seqs=np.zeros((layout.SEQ_ROWS, FIRST_SEQS), np.int64),
        tables=np.zeros(FIRST_ARENA, np.int32),
        entries=entries,
        buckets=np.full(2 << cached.bit_length(), layout.NONE, np.int32),
        tokens=np.zeros((cached + 1, block_size if prefix_cache else 0), np.int32),
    )


def with_sequence(state: State, seq: int) -> State:
    """The state with room for sequence `seq`."""
    extra = max(seq + 1, 2 * state.seqs.shape[1]) - state.seqs.shape[1]
    return state._replace(seqs=np.pad(state.seqs, ((0, 0), (0, extra))))


def arena_size(state: State, size: int, wanted: int) -> int:
    """The arena to repack into: the same, or one at least twice as large if that would be tight."""
    needed = int(state.seqs[layout.CAPACITY].sum()) + wanted
    return size if 4 * needed <= size else max(2 * size, 4 * needed)


def hits_of(
    state: State, handle: Int64s, tokens: Int32s, salt: int, window: int
) -> tuple[Int32s, int]:
    """The table that a match would open, until the next call, and a window's hash of its prefix."""
    if not window:
        return state.blocks[layout.TAKEN, : prefix.lookup(handle, tokens, salt)], 0
    found = np.empty(len(tokens) // state.counters.item(layout.BLOCK_SIZE), np.int32)
    hits, chain = prefix.lookup_window(handle, tokens, salt, window, found)
    return found[:hits], chain


def table_of(state: State, seq: int) -> Int32s:
    if not (0 <= seq < state.seqs.shape[1] and state.seqs[layout.CAPACITY, seq]):
        raise error_for(layout.NOT_OPEN, seq)
    start, length = state.seqs[layout.START, seq], state.seqs[layout.LENGTH, seq]
    return state.tables[start : start - (-length // state.counters[layout.BLOCK_SIZE])].copy()


def snapshot_of(state: State) -> PoolSnapshot:
    counters, blocks = state.counters.tolist(), state.blocks
    queue = state.queue[counters[layout.QUEUE_HEAD] : counters[layout.QUEUE_TAIL]]
    blanks = blocks[layout.STACK, : counters[layout.BLANKS]][::-1]
    (seqs,) = state.seqs[layout.CAPACITY].nonzero()
    starts = state.seqs[layout.START, seqs].tolist()
    lengths = dict(zip(seqs.tolist(), state.seqs[layout.LENGTH, seqs].tolist(), strict=True))
    return PoolSnapshot(
        refcounts=blocks[layout.REFS].copy(),
        holds=blocks[layout.HOLDS].copy(),
        keyed=blocks[layout.KEYED] != 0,
        free_order=np.concatenate([blanks, queue[queue != layout.NONE]]),
        tables={
            seq: state.tables[start : start - (-length // counters[layout.BLOCK_SIZE])].tolist()
            for start, (seq, length) in zip(starts, lengths.items(), strict=True)
        },
        lengths=lengths,
    )


class Salts(dict[str | None, int]):
    """Numbers each cache salt as it is first seen. Hashing them could make two collide."""

    def __init__(self) -> None:
        super().__init__({None: 0})

    def __missing__(self, salt: str | None) -> int:
        self[salt] = number = len(self)
        return number

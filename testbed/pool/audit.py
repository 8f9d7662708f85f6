"""The rules that every snapshot of a sound pool keeps."""

from __future__ import annotations

from itertools import chain

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.pool import PoolSnapshot, blocks_for
from testbed.core.step import NULL_BLOCK


def audit(snapshot: PoolSnapshot, block_size: int) -> None:
    """Raise `InvariantError` unless refcounts, tables, holds and the free order agree."""
    refcounts, holds = np.asarray(snapshot.refcounts), np.asarray(snapshot.holds)
    listed = np.fromiter(chain.from_iterable(snapshot.tables.values()), np.int64)
    in_tables = _occurrences(listed[listed != NULL_BLOCK], len(refcounts), "a table")
    for block in np.flatnonzero((refcounts != in_tables + holds) | (holds < 0))[:1].tolist():
        raise InvariantError(
            "refcounts",
            f"its refcount is {refcounts[block]}, with {in_tables[block]} table references "
            f"and {holds[block]} holds",
            block=block,
        )
    free = np.asarray(snapshot.free_order, np.int64)
    in_order = _occurrences(free, len(refcounts), "the free order")
    for block in np.flatnonzero(in_order != (refcounts == 0))[:1].tolist():
        raise InvariantError(
            "blocks_add_up",
            f"its refcount is {refcounts[block]}, and it is in the free order "
            f"{in_order[block]} times",
            block=block,
        )
    for seq, table in snapshot.tables.items():
        length = snapshot.lengths[seq]
        require_fitting_table(seq, len(table), length, block_size)
        if length % block_size and (in_tables[table[-1]] > 1 or snapshot.keyed[table[-1]]):
            detail = f"sequence {seq} will write to a partial block that others can read"
            raise InvariantError("tail_is_private", detail, block=table[-1])


def require_fitting_table(seq: int, blocks: int, length: int, block_size: int) -> None:
    if blocks != blocks_for(length, block_size):
        detail = f"sequence {seq} has {blocks} blocks for {length} tokens"
        raise InvariantError("table_fits_length", detail)


def require_known_blocks(blocks: np.ndarray, num_blocks: int, where: str) -> None:
    for block in blocks[(blocks < 0) | (blocks >= num_blocks)][:1].tolist():
        raise InvariantError("blocks_add_up", f"{where} names an unknown block", block=block)


def _occurrences(blocks: np.ndarray, num_blocks: int, where: str) -> np.ndarray:
    require_known_blocks(blocks, num_blocks, where)
    return np.bincount(blocks, minlength=num_blocks)

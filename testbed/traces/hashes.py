"""A trace's `hash_ids`: one id for each block of a prompt."""

import re
from typing import Any

import numpy as np

from testbed.core.pool import blocks_for
from testbed.scenario.prompts import text_key
from testbed.traces.columns import Integers
from testbed.traces.spelling import is_null
from testbed.traces.tables import Batch

NO_HASHES = -1


def read_hashes(batch: Batch, lengths: Integers, block_size: int) -> tuple[Integers, Integers]:
    """How many hash ids each row has, and all of them."""
    counts = np.full(len(lengths), NO_HASHES)
    ids: list[Any] = []
    for row, cell in enumerate(batch.columns.get("hash_ids", ())):
        if is_null(cell):
            continue
        listed = cell if isinstance(cell, list) else re.findall(r"[^\s,;|\[\]()'\"]+", str(cell))
        if not listed:
            continue
        length = int(lengths[row])
        if length and len(listed) != blocks_for(length, block_size):
            batch.fail(row, "hash_ids", _misfit(len(listed), length, block_size))
        counts[row] = len(listed)
        ids += listed
    if set(map(type, ids)) <= {int} and max(map(abs, ids), default=0) < 2**63:
        return counts, np.array(ids, np.int64)
    for at, each in enumerate(ids):
        if is_null(each):  # as an id, it would make unlike prompts share a block
            row = int(np.searchsorted(np.cumsum(counts.clip(0)), at, "right"))
            batch.fail(row, "hash_ids", "has a null among its ids")
    return counts, np.array([_hash_key(each) for each in ids], np.int64)


def _hash_key(hash_id: object) -> int:
    text = str(hash_id).strip().removesuffix(".0")
    small = re.fullmatch(r"-?[0-9]{1,19}", text) and abs(int(text)) < 2**63
    return int(text) if small else text_key(text)


def _misfit(count: int, length: int, block_size: int) -> str:
    needed = blocks_for(length, block_size)
    fitting = [2**power for power in range(16) if -(-length // 2**power) == count]
    fix = f"; `hash_block_size: {fitting[0]}` would fit this row" if fitting else ""
    return (
        f"has {count} ids, but {length} prompt tokens need {needed} "
        f"at a hash_block_size of {block_size}{fix}"
    )

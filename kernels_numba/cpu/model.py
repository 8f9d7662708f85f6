"""The synthetic model, which `testbed/models/synthetic.py` states in NumPy.

`cache` is (kv, tables, starts, block_size, groups). The last entry of `kv` belongs to no block and
takes the accesses of a null block or a broken table, so that they give wrong tokens and no crash.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, int64, uint32

from kernels_numba.batch_layout import GROUP_BLOCK_SIZE, GROUP_TAG, START, WINDOW
from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.weights import helper, small_helper

GOLDEN = uint32(0x9E3779B9)
MIX_A = uint32(0x7FEB352D)
MIX_B = uint32(0x846CA68B)
ZERO_LOGIT_BITS = int32(0x49800000)
NAT = float32(2.0**-23)
END_LOGIT = float32(64.0)


# Numba's operators widen to 64 bits, which makes vector code four times as slow. Ufuncs do not.
@small_helper
def fold(h: Any, shift: Any) -> Any:
    return np.bitwise_xor(h, np.right_shift(h, shift))


@small_helper
def mix(h: Any) -> Any:
    h = np.multiply(fold(h, uint32(16)), MIX_A)
    return fold(np.multiply(fold(h, uint32(15)), MIX_B), uint32(16))


@small_helper
def token_hash(token: int, position: int) -> Any:
    return mix(np.add(np.multiply(uint32(token), GOLDEN), np.multiply(uint32(position + 1), MIX_B)))


@helper
def hash_tokens(tokens: Any, start: int, end: int) -> Any:
    """What `tokens[start:end]` add to the hash of a prefix."""
    total, part = uint32(0), tokens[start:end]
    for i in range(len(part)):
        total = np.add(total, token_hash(part[i], start + i))
    return total


@small_helper
def _tagged(value: Any, group: int) -> Any:
    return np.add(uint32(value), uint32(group * GROUP_TAG))


@small_helper
def _window_start(groups: Any, group: int, query: int) -> int:
    return max(query + 1 - groups[group, WINDOW], 0) if groups[group, WINDOW] else 0


@small_helper
def locate(cache: Any, slot: int, group: int, position: int) -> int:
    """The index in `kv` of a sequence's position."""
    kv, tables, starts, stride, groups = cache
    size = groups[group, GROUP_BLOCK_SIZE]
    index = int64(np.floor_divide(uint32(position), uint32(size)))
    entry = starts[slot * len(groups) + group] + index
    at = tables[entry] * stride + position - index * size if 0 <= entry < len(tables) else -1
    return at if 0 <= at < len(kv) else len(kv) - 1


@small_helper
def store(cache: Any, slot: int, position: int, prefix: Any) -> None:
    for group in range(len(cache[4])):
        cache[0][locate(cache, slot, group, position)] = _tagged(prefix, group)


@small_helper
def write_token(cache: Any, row: Any) -> None:
    row.prefix = np.add(row.prefix, token_hash(row.token, row.computed))
    store(cache, row.slot, row.computed, row.prefix)
    row.computed += 1


@helper
def _write_chunk(cache: Any, row: Any, group: int, tokens: Any) -> None:
    kv, size = cache[0], cache[4][group, GROUP_BLOCK_SIZE]
    position, value = int64(row.computed), _tagged(row.prefix, group)
    room = size - position % size
    while len(tokens):
        at = locate(cache, row.slot, group, position)
        block = kv[at : at + min(room, len(tokens))]
        for j in range(len(block)):
            value = np.add(value, token_hash(tokens[j], position + j))
            block[j] = value
        position, tokens, room = position + room, tokens[room:], size


@jit(_nrt=False)
def prefill(cache: Any, rows: Any, chunks: Any) -> None:
    """Write the KV of each row's first tokens. A row that has none only reads."""
    for i in range(len(rows)):
        row = rows[i]
        if row.slot >= 0 and row.count == 1:
            write_token(cache, row)
        elif row.slot >= 0 and row.count:
            tokens = chunks[row.offset : row.offset + row.count]
            for group in range(len(cache[4])):
                _write_chunk(cache, row, group, tokens)
            row.computed += row.count
            row.prefix = cache[0][locate(cache, row.slot, 0, row.computed - 1)]


@jit(_nrt=False)
def read_chunk_windows(cache: Any, rows: Any) -> None:
    """Spoil each chunk whose first token's window begins in a null block.

    Only the last token of a chunk has logits, and its own window may lie well past that block.
    """
    groups = cache[4]
    for i in range(len(rows)):
        row = rows[i]
        for group in range(len(groups) if row.count > 1 else 0):
            edge = _window_start(groups, group, row.computed)
            if locate(cache, row.slot, group, edge) == len(cache[0]) - 1:
                row.prefix += 1


@small_helper
def read_context(cache: Any, slot: int, length: int) -> Any:
    """Hash, in each group, the last slot, an earlier one that it chooses, and a window's first."""
    kv, groups, context = cache[0], cache[4], uint32(0)
    for group in range(len(groups)):
        first, last = (
            _window_start(groups, group, length - 1),
            locate(cache, slot, group, length - 1),
        )
        earlier = first + ((int64(kv[last]) * (length - first)) >> 32)
        h = mix(np.add(kv[last], mix(kv[locate(cache, slot, group, earlier)])))
        if groups[group, WINDOW]:
            h = mix(np.add(h, kv[locate(cache, slot, group, first)]))
        context = np.add(context, h)
    return context


@jit(_nrt=False)
def fill_row(row: Any, end_token: int, end_threshold: int, out: Any) -> None:
    key, counter = mix(np.add(row.context, GOLDEN)), row.context
    for token in range(len(out)):
        h = mix(np.add(np.multiply(fold(counter, uint32(15)), MIX_A), key))
        uniform = float32(int32(np.add(np.right_shift(h, uint32(8)), uint32(1))))
        out[token] = float32(np.subtract(ZERO_LOGIT_BITS, uniform.view(int32))) * NAT
        counter = np.add(counter, GOLDEN)
    if key < end_threshold:
        out[end_token] = END_LOGIT
    if row.poisoned:
        out[len(out) // 2] = np.nan


@jit(_nrt=False)
def fill_logits(rows: Any, wanted: Any, end_token: int, end_threshold: int, out: Any) -> None:
    for i in wanted:
        fill_row(rows[i], end_token, end_threshold, out[i])


@jit(_nrt=False)
def first_wrong(cache: Any, slot: int, group: int, tokens: Any, start: int) -> int:
    """The first position from `start` whose KV is not that of `tokens`, or -1."""
    kv, size = cache[0], cache[4][group, GROUP_BLOCK_SIZE]
    value, room = _tagged(hash_tokens(tokens, int64(0), start), group), size - start % size
    while start < len(tokens):
        at, known = locate(cache, slot, group, start), tokens[start : start + room]
        block = kv[at : min(at + len(known), len(kv) - 1)]
        for j in range(len(block)):
            value = np.add(value, token_hash(known[j], start + j))
            if block[j] != value:
                return start + j
        if len(block) < len(known):
            return start
        start, room = start + len(known), size
    return -1


@helper
def _checksum(groups: Any, tokens: Any, first_query: int) -> Any:
    """What the GPU's `finish` kernel gives for tables that hold the KV of `tokens`."""
    total = uint32(0)
    for group in range(len(groups)):
        start = _window_start(groups, group, first_query)
        value, part = _tagged(hash_tokens(tokens, int64(0), start), group), tokens[start:]
        for j in range(len(part)):
            value = np.add(value, token_hash(part[j], start + j))
            total = np.add(total, np.multiply(value, uint32(2 * (start + j) + 1)))
    return total


@jit(_nrt=False)
def check_rows(
    cache: Any, rows: Any, live: int, states: Any, history: Any, extents: Any, checksums: Any
) -> tuple[int, int, int]:
    """The first (row, group, position) with wrong KV among the unverified and the finished rows.

    The row is -1 if there is none. With a GPU's `checksums`, only the row is known.
    """
    groups = cache[4]
    for i in range(live):
        row, state = rows[i], states[rows[i].slot]
        if not (row.unverified or state.finish):
            continue
        tokens = history[extents[START, row.slot] :][: min(state.computed, row.check_end)]
        if len(checksums):
            if uint32(checksums[i]) != _checksum(groups, tokens, row.first_query):
                return i, 0, -1
            continue
        for group in range(len(groups)):
            start = _window_start(groups, group, row.first_query)
            position = first_wrong(cache, int64(row.slot), group, tokens, start)
            if position >= 0:
                return i, group, position
    return -1, 0, 0

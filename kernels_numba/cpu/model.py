"""The synthetic model, which `testbed/models/synthetic.py` states in NumPy.

`cache` is (kv, tables, starts, block_size). The last entry of `kv` belongs to no block and takes
the accesses of a broken table, so that a faulty pool gives wrong tokens and not a crash.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint32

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
def prefix_hash(tokens: Any) -> Any:
    total = uint32(0)
    for position in range(len(tokens)):
        total = np.add(total, token_hash(tokens[position], position))
    return total


@small_helper
def locate(cache: Any, slot: int, position: int) -> int:
    """The index in `kv` of a sequence's position."""
    kv, tables, starts, block_size = cache
    index = np.int64(np.floor_divide(uint32(position), uint32(block_size)))
    entry = starts[slot] + index
    at = (tables[entry] - index) * block_size + position if 0 <= entry < len(tables) else -1
    return at if 0 <= at < len(kv) else len(kv) - 1


@helper
def _write_tokens(cache: Any, slot: int, position: int, value: Any, tokens: Any) -> None:
    kv, _, _, block_size = cache
    room = block_size - position % block_size
    while len(tokens):
        at = locate(cache, slot, position)
        block = kv[at : at + min(room, len(tokens))]
        for j in range(len(block)):
            value = np.add(value, token_hash(tokens[j], position + j))
            block[j] = value
        position, tokens, room = position + room, tokens[room:], block_size


@jit(_nrt=False)
def prefill(cache: Any, rows: Any, chunks: Any) -> None:
    """Write the KV of each row's chunk of tokens."""
    kv = cache[0]
    for i in range(len(rows)):
        row = rows[i]
        if row.slot < 0:
            continue
        start, before = np.int64(row.length), uint32(row.prefix)
        if row.prefix < 0:
            before = kv[locate(cache, row.slot, start - 1)]
        if row.count == 1:
            kv[locate(cache, row.slot, start)] = before + token_hash(row.token, start)
        else:
            tokens = chunks[row.offset : row.offset + row.count]
            _write_tokens(cache, row.slot, start, before, tokens)
        row.length += row.count


@helper
def decode(cache: Any, rows: Any, tokens: Any) -> None:
    """Write the KV of the token that each row has just sampled."""
    kv = cache[0]
    for i in range(len(rows)):
        row = rows[i]
        if row.slot >= 0:
            before = kv[locate(cache, row.slot, row.length - 1)]
            kv[locate(cache, row.slot, row.length)] = before + token_hash(tokens[i], row.length)
            row.length += 1
            row.position += 1


@small_helper
def read_context(cache: Any, slot: int, length: int) -> Any:
    """Hash the last KV slot and an earlier one, which the last chooses."""
    kv = cache[0]
    last = kv[locate(cache, slot, length - 1)]
    return mix(np.add(last, mix(kv[locate(cache, slot, (np.int64(last) * length) >> 32)])))


@jit(_nrt=False)
def fill_row(context: Any, end_token: int, end_threshold: int, out: Any) -> None:
    key, counter = mix(np.add(context, GOLDEN)), context
    for token in range(len(out)):
        h = mix(np.add(np.multiply(fold(counter, uint32(15)), MIX_A), key))
        uniform = float32(int32(np.add(np.right_shift(h, uint32(8)), uint32(1))))
        out[token] = float32(np.subtract(ZERO_LOGIT_BITS, uniform.view(int32))) * NAT
        counter = np.add(counter, GOLDEN)
    if key < end_threshold:
        out[end_token] = END_LOGIT


@jit(_nrt=False)
def fill_logits(cache: Any, rows: Any, end_token: int, end_threshold: int, out: Any) -> None:
    for i in range(len(rows)):
        row = rows[i]
        context = read_context(cache, row.slot, row.length) if row.slot >= 0 else uint32(0)
        fill_row(context, end_token, end_threshold, out[i])
        if row.poisoned:
            out[i, out.shape[1] // 2] = np.nan


@jit(_nrt=False)
def first_wrong(cache: Any, slot: int, tokens: Any) -> int:
    """The first position whose KV is not that of `tokens`, or -1."""
    kv, _, _, block_size = cache
    value = uint32(0)
    for start in range(0, len(tokens), block_size):
        at, known = locate(cache, slot, start), tokens[start : start + block_size]
        block = kv[at : min(at + len(known), len(kv) - 1)]
        for j in range(len(block)):
            value = np.add(value, token_hash(known[j], start + j))
            if block[j] != value:
                return start + j
        if len(block) < len(known):
            return start
    return -1


@jit(_nrt=False)
def copy_blocks(origin: Any, kv: Any, block_size: int, sources: Any, targets: Any) -> None:
    for i in range(len(sources)):
        for j in range(block_size):
            kv[targets[i] * block_size + j] = origin[sources[i] * block_size + j]

"""The synthetic model, which `testbed/models/synthetic.py` states in NumPy."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, int64, uint32

from kernels_numba.gpu.block import block_exclusive_sum, block_max
from kernels_numba.gpu.primitives import (
    float32_from_bits,
    float_bits,
    multiply,
    view,
    wait_for_previous_kernel,
)
from kernels_numba.gpu.runtime import cuda, device

GOLDEN, MIX_A, MIX_B = uint32(0x9E3779B9), uint32(0x7FEB352D), uint32(0x846CA68B)
ZERO_LOGIT_BITS, NAN_BITS = int32(0x49800000), uint32(0x7FC00000)
NAT, END_LOGIT = float32(2.0**-23), float32(64.0)

# ROW of testbed/core/batch.py: its size, the indices of its int32 fields, and of its int64 one.
ROW_BYTES = 72
SLOT, LENGTH, COUNT, OFFSET, TOKEN, POISONED, STEP, POSITION, CONTEXT = 0, 1, 2, 3, 4, 6, 7, 12, 17
PREFIX = 4


class Cache(NamedTuple):
    kv: int
    tables: int
    starts: int
    block_size: int
    table_entries: int
    spare: int  # the slot past the last block, which takes the accesses of a broken table


class Shape(NamedTuple):
    vocab: int
    end_token: int
    end_threshold: int


@device
def _mix(value: Any) -> Any:
    h = uint32(value)
    h = uint32(uint32(h ^ (h >> uint32(16))) * MIX_A)
    h = uint32(uint32(h ^ (h >> uint32(15))) * MIX_B)
    return uint32(h ^ (h >> uint32(16)))


@device
def _token_hash(token: int, position: int) -> Any:
    return _mix(uint32(token) * GOLDEN + uint32(position + 1) * MIX_B)


@device
def _locate(cache: Cache, slot: int, position: int) -> Any:
    index = int64(uint32(position) // uint32(cache.block_size))
    entry, at = view(cache.starts, int64)[slot] + index, int64(-1)
    if 0 <= entry < cache.table_entries:
        at = (int64(view(cache.tables, int32)[entry]) - index) * cache.block_size + position
    return at if 0 <= at < cache.spare else cache.spare


@device
def _read(cache: Cache, slot: int, position: int) -> Any:
    return view(cache.kv, uint32)[_locate(cache, slot, position)]


@device
def _prefix_of(cache: Cache, address: int) -> Any:
    """The hash of a row's tokens so far. The host gives it where another row may be writing it."""
    row, given = view(address, int32), view(address, int64)[PREFIX]
    return uint32(given) if given >= 0 else _read(cache, row[SLOT], row[LENGTH] - 1)


@device
def _advance(address: int, count: int) -> None:
    view(address, int32)[LENGTH] += count
    view(address, int64)[PREFIX] = -1


def prefill(cache: Cache, rows: int, chunks: int) -> None:
    """A block a row: write the KV of its chunk, but for the last token, which `decode` takes."""
    address = rows + cuda.blockIdx.x * ROW_BYTES
    row = view(address, int32)
    slot, length, count = row[SLOT], row[LENGTH], row[COUNT] - 1
    if slot < 0 or count == 0:
        return
    before = int64(_prefix_of(cache, address))
    for first in range(0, count, cuda.blockDim.x):
        i, own = first + cuda.threadIdx.x, int64(0)
        if i < count:
            own = int64(_token_hash(view(chunks, int32)[row[OFFSET] + i], length + i))
        lower, total = block_exclusive_sum(own)
        if i < count:
            value = (before + lower + own) & 0xFFFFFFFF
            view(cache.kv, uint32)[_locate(cache, slot, length + i)] = value
        before += total
    if cuda.threadIdx.x == 0:  # every thread read the length before the sum's barrier
        _advance(address, count)


def decode(cache: Cache, rows: int, count: int, sampled: int) -> None:
    """One block: write the KV of a token for every row, then read each row's context back.

    The sampler leaves each step's tokens in the first line of `sampled`, and this moves those of
    step s to line s + 1. So its arguments never change.
    """
    wait_for_previous_kernel()
    lines = view(sampled, int32)
    for i in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        address = rows + i * ROW_BYTES
        row = view(address, int32)
        slot, length, token, step = row[SLOT], row[LENGTH], row[TOKEN], row[STEP]
        if slot < 0:
            continue
        before = _prefix_of(cache, address)
        if step > 0:
            token = lines[i]
            lines[step * count + i] = token
            row[POSITION] += 1
        value = uint32(before + _token_hash(token, length))
        view(cache.kv, uint32)[_locate(cache, slot, length)] = value
        row[STEP] = step + 1
        _advance(address, 1)
    cuda.syncthreads()
    for i in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        row = view(rows + i * ROW_BYTES, int32)
        if row[SLOT] >= 0:
            last = _read(cache, row[SLOT], row[LENGTH] - 1)
            earlier = _read(cache, row[SLOT], (int64(last) * row[LENGTH]) >> 32)
            view(rows + i * ROW_BYTES, uint32)[CONTEXT] = _mix(last + _mix(earlier))


def fill_logits(rows: int, shape: Shape, parts: int, logits: int) -> None:
    """`parts` blocks a row."""
    line = int64(uint32(cuda.blockIdx.x) // uint32(parts))
    row = view(rows + line * ROW_BYTES, uint32)
    wait_for_previous_kernel()
    context = row[CONTEXT]
    key = _mix(context + GOLDEN)
    end_token = shape.end_token if int64(key) < shape.end_threshold else -1
    poisoned_token = shape.vocab // 2 if row[POISONED] else -1
    out = view(logits + 4 * line * shape.vocab, np.float32)
    token = (cuda.blockIdx.x - line * parts) * cuda.blockDim.x + cuda.threadIdx.x
    while token < shape.vocab:
        h = uint32(context + uint32(token) * GOLDEN)
        h = _mix(uint32(h ^ (h >> uint32(15))) * MIX_A + key)
        uniform = float32(int32(int32(h >> uint32(8)) + int32(1)))
        logit = multiply(float32(int32(ZERO_LOGIT_BITS - int32(float_bits(uniform)))), NAT)
        if token == end_token:
            logit = END_LOGIT
        out[token] = float32_from_bits(NAN_BITS) if token == poisoned_token else logit
        token += parts * cuda.blockDim.x


def first_wrong(cache: Cache, checks: int, tokens: int) -> None:
    """A block a check, which is (slot, offset in `tokens`, length, result).

    The result is the first position whose KV is wrong, or else the length.
    """
    check = view(checks + 16 * cuda.blockIdx.x, int32)
    slot, known, first = check[0], view(tokens + 4 * int64(check[1]), int32), int64(check[2])
    for i in range(cuda.threadIdx.x, first, cuda.blockDim.x):
        before = _read(cache, slot, i - 1) if i else uint32(0)
        if _read(cache, slot, i) != uint32(before + _token_hash(known[i], i)):
            first = int64(i)
            break
    first = int64(-block_max(-first))
    if cuda.threadIdx.x == 0:
        check[3] = first


def copy_blocks(origin: int, kv: int, block_size: int, pairs: int) -> None:
    """A block a (source, target) pair."""
    pair = view(pairs + 8 * cuda.blockIdx.x, int32)
    source, target = int64(pair[0]) * block_size, int64(pair[1]) * block_size
    for i in range(cuda.threadIdx.x, block_size, cuda.blockDim.x):
        view(kv, uint32)[target + i] = view(origin, uint32)[source + i]

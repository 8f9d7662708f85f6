"""The synthetic model's KV, which `testbed/models/synthetic.py` states in NumPy."""

from typing import Any, NamedTuple

from numpy import int32, int64, uint32

from kernels_numba.batch_layout import GROUP_BLOCK_SIZE, GROUP_TAG, WINDOW
from kernels_numba.gpu.primitives import view
from kernels_numba.gpu.runtime import device

GOLDEN, MIX_A, MIX_B = uint32(0x9E3779B9), uint32(0x7FEB352D), uint32(0x846CA68B)
LOW_WORD = 0xFFFFFFFF


class Cache(NamedTuple):
    kv: int
    tables: int
    starts: int
    groups: int
    group_count: int
    stride: int
    table_entries: int
    spare: int  # the slot past the last block, which takes the accesses of a broken table


@device
def mix(value: Any) -> Any:
    h = uint32(value)
    h = uint32(uint32(h ^ (h >> uint32(16))) * MIX_A)
    h = uint32(uint32(h ^ (h >> uint32(15))) * MIX_B)
    return uint32(h ^ (h >> uint32(16)))


@device
def token_hash(token: int, position: int) -> Any:
    return mix(uint32(int64(token) & LOW_WORD) * GOLDEN + uint32(position + 1) * MIX_B)


@device
def locate(cache: Cache, slot: int, group: int, position: int) -> Any:
    size = view(cache.groups, int64)[2 * group + GROUP_BLOCK_SIZE]
    index = int64(uint32(position) // uint32(size))
    entry, at = view(cache.starts, int64)[slot * cache.group_count + group] + index, int64(-1)
    if 0 <= entry < cache.table_entries:
        at = int64(view(cache.tables, int32)[entry]) * cache.stride + position - index * size
    return at if 0 <= at < cache.spare else cache.spare


@device
def _read(cache: Cache, slot: int, group: int, position: int) -> Any:
    return int64(view(cache.kv, uint32)[locate(cache, slot, group, position)])


@device
def store(cache: Cache, slot: int, position: int, prefix: int) -> None:
    for group in range(cache.group_count):
        value = (prefix + group * GROUP_TAG) & LOW_WORD
        view(cache.kv, uint32)[locate(cache, slot, group, position)] = value


@device
def window_start(cache: Cache, group: int, query: int) -> Any:
    window = view(cache.groups, int64)[2 * group + WINDOW]
    return int64(query + 1 - window if 0 < window <= query else 0)


@device
def read_context(cache: Cache, slot: int, length: int) -> Any:
    context = int64(0)
    for group in range(cache.group_count):
        first, last = window_start(cache, group, length - 1), _read(cache, slot, group, length - 1)
        earlier = _read(cache, slot, group, first + ((last * (length - first)) >> 32))
        h = int64(mix((last + int64(mix(earlier))) & LOW_WORD))
        if view(cache.groups, int64)[2 * group + WINDOW]:
            h = int64(mix((h + _read(cache, slot, group, first)) & LOW_WORD))
        context += h
    return context & LOW_WORD

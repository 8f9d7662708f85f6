"""The shared memory of a block, and the search of a running sum in it."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    about_one_over,
    shared_view,
    warp_broadcast,
    warp_inclusive_sum,
    warp_max,
    warp_slots,
    warp_sum,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32

from .call import Settings
from .cluster import block_in_cluster, cluster_share
from .exact import WORD, Scale, scale_at
from .pack import warp_total
from .row import GROUP, TILE
from .variant import LARGE, THREADS

LEVELS, BINS, MAX_CANDIDATES, MAX_LIVE_GROUPS, FEW = 2048, 512, 4096, 2048, 128
TOO_MANY = MAX_CANDIDATES + 1
MAX_TILES = 2048 if LARGE else 512
GROUP_SIZE = TILE if LARGE else GROUP
WARPS, LEVELS_A_THREAD = THREADS // WARP, LEVELS // THREADS
# It changes no count of tiles, and lets the compiler keep counts and offsets in 32 bits.
_TILE_MASK = 4095

# Byte offsets. The level counts also hold the weights of the tile that is drawn from.
LEVEL_COUNTS = 0
BIN_SUMS = LEVEL_COUNTS + 4 * LEVELS
CANDIDATES = BIN_SUMS + 8 * BINS
FEW_RANKS = CANDIDATES + 8 * MAX_CANDIDATES
FEW_MEASURES = FEW_RANKS + 8 * FEW
LIVE_GROUPS = BIN_SUMS  # never both at once
BY_TOKEN = FEW_MEASURES + 8 * FEW
COUNTERS = BY_TOKEN + FEW
NOTES = COUNTERS + 32
INBOX = NOTES + 96
SETTINGS = INBOX + 16
WARP_SUMS = SETTINGS + 48
WORKSPACE_BYTES = 51584  # as in testbed/backends/sampler_geometry.py
# The counters, which are uint32. The first four are a band's census.
ABOVE, MEMBERS, LOWEST, HIGHEST, LIVE, FINALISTS = range(6)
# The notes, which are int64.
CROSSING_INDEX, CROSSING_BEFORE, CHOSEN, UNIFORM, OUTPUT = range(5)
RAW_TOTAL, RAW_BEST, CALLED = range(5, 8)  # these and the next start at 0
# What the others read of the first block, once it has called them for a sweep.
ROW_BEST, FLOOR, LIKELY, ROW_MASS = range(8, 12)


class Summaries(NamedTuple):
    """The part of shared memory that grows with the vocabulary, by byte offsets."""

    tiles: int
    groups: int
    owners_per_tile: Real
    own_start: int
    own_end: int
    first_tile: int  # of this warp
    found: int  # two int64 for each own tile: its mass, and its members over its best key
    group_best: int
    tile_mass: int
    tile_best: int
    tile_members: int
    raw_found: int  # last, since only raw logprobs get room for it


@device
def thread_id() -> int:
    return i64(cuda.threadIdx.x)


@device
def barrier() -> None:
    cuda.syncthreads()


@device
def count_up(counter: int, by: int) -> int:
    return i64(cuda.atomic.add(shared_view(COUNTERS, np.uint32), counter, u32(by)))


@device
def counted(counter: int) -> int:
    return i64(shared_view(COUNTERS, np.uint32)[counter])


@device
def summaries(vocab: int) -> Summaries:
    tiles = (vocab + TILE - 1) // TILE & _TILE_MASK
    groups = (tiles + 3) // 4 * 4 if LARGE else tiles * WARP
    share = cluster_share(tiles) & _TILE_MASK
    start, group_best = block_in_cluster() * share, WORKSPACE_BYTES + 16 * tiles
    mass = group_best + 4 * groups
    end, found = min(start + share, tiles), i64(WORKSPACE_BYTES)
    best, members = mass + 8 * tiles, mass + 12 * tiles
    # The broadcast shows the compiler that a warp's lanes stay together in a loop over tiles.
    first = start + (i64(warp_broadcast(u32(warp_id()), 0)) & (WARP - 1))
    per_tile, raw = about_one_over(f32(u32(share))), mass + 16 * tiles
    return Summaries(
        tiles, groups, per_tile, start, end, first, found, group_best, mass, best, members, raw
    )


@device
def write_settings(f: Settings) -> None:
    reals, words = shared_view(SETTINGS, np.float32), shared_view(SETTINGS + 24, np.uint32)
    reals[0], reals[1], reals[2] = scale_at(f.temperature)
    reals[3], reals[4], reals[5] = f.temperature, f.top_p, f.min_p
    flags = i64(f.greedy) | i64(f.filtered) << 1 | i64(f.needs_row_mass) << 2
    words[0], words[1] = f.top_k, flags | i64(f.min_p_first) << 3 | i64(f.valid) << 4
    random = shared_view(SETTINGS + 32, np.int64)
    random[0], random[1] = f.seed, f.position


@device
def settings() -> Settings:
    """Every lane of a warp must make the call, whose shuffle shows that they all branch alike."""
    reals, words = shared_view(SETTINGS, np.float32), shared_view(SETTINGS + 24, np.uint32)
    flags, random = i64(warp_broadcast(words[1], 0)), shared_view(SETTINGS + 32, np.int64)
    return Settings(
        reals[3], reals[4], reals[5], i64(words[0]),
        flags & 1 != 0, flags & 2 != 0, flags & 4 != 0, flags & 8 != 0, flags & 16 != 0,
        random[0], random[1],
    )  # fmt: skip


@device
def scale() -> Scale:
    reals = shared_view(SETTINGS, np.float32)
    return Scale(reals[0], reals[1], reals[2])


@device
def clear_levels() -> None:
    for j in range(LEVELS_A_THREAD // 2):
        shared_view(LEVEL_COUNTS, np.int64)[j * THREADS + thread_id()] = 0


@device
def clear_census() -> None:
    if thread_id() <= LIVE:
        shared_view(COUNTERS, np.uint32)[thread_id()] = WORD if thread_id() == LOWEST else 0


@device
def atomic_add_wide(offset: int, value: int) -> None:
    words = shared_view(offset, np.uint32)
    high = (value + i64(cuda.atomic.add(words, 0, u32(value & WORD)))) >> 32
    if high:
        cuda.atomic.add(words, 1, u32(high))


@device
def warp_count_of(count: int) -> int:
    return i64(warp_sum(u32(count)))


@device
def warp_max_key(key: int) -> int:
    return i64(warp_max(u32(key)))


@device
def warp_min_key(key: int) -> int:
    return WORD - warp_max_key(WORD - key)


@device
def _of_each_warp(value: int) -> int:
    slots = warp_slots()
    if lane_id() == WARP - 1:
        slots[warp_id()] = value
    barrier()
    value = slots[lane_id()] if lane_id() < WARPS else i64(0)
    barrier()
    return value


@device
def block_total(value: int) -> int:
    return warp_total(_of_each_warp(warp_total(value)))


@device
def block_max_key(key: int) -> int:
    return warp_max_key(_of_each_warp(warp_max_key(key)))


class RunningSum(NamedTuple):
    stretch: int  # the items of each thread
    length: int
    mine: int
    before: int
    total: int


@device
def running_sum(items: Any, length: int, most: int) -> RunningSum:
    """Over an array in shared memory, whose length is at most the constant `most`.

    Each thread reads a stretch of its own, so one that has written just that needs no barrier.
    """
    stretch, mine = (most + THREADS - 1) // THREADS, i64(0)
    for j in range(stretch):
        i = thread_id() * stretch + j
        mine += i64(items[i]) if i < length else 0
    # One barrier is enough, since another always comes before these slots are written again.
    through_me, slots = warp_inclusive_sum(mine), shared_view(WARP_SUMS, np.int64)
    if lane_id() == WARP - 1:
        slots[warp_id()] = through_me
    barrier()
    of_warp = slots[lane_id()] if lane_id() < WARPS else i64(0)
    before = warp_total(of_warp if lane_id() < warp_id() else i64(0)) + through_me - mine
    return RunningSum(stretch, length, mine, before, warp_total(of_warp))


@device
def exceeds(items: Any, sums: RunningSum, target: int) -> tuple[int, int]:
    """Where the sum first exceeds `target`, which is less than the total, and the sum before it."""
    notes, first = shared_view(NOTES, np.int64), thread_id() * sums.stretch
    if 0 <= target - sums.before < sums.mine:
        index, before, through = first, sums.before, sums.before
        for j in range(sums.stretch - 1):
            through += i64(items[first + j]) if first + j < sums.length else 0
            if through <= target:
                index, before = first + j + 1, through
        notes[CROSSING_INDEX], notes[CROSSING_BEFORE] = index, before
    barrier()
    return i64(u32(notes[CROSSING_INDEX])), notes[CROSSING_BEFORE]

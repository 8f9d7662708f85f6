// The shared memory of a block, and the search of a running sum in it.
#pragma once
#include "row.cuh"
#include "team.cuh"

constexpr int LEVELS = 2048;
constexpr int BINS = 512;
constexpr int MAX_CANDIDATES = 4096;
constexpr int MAX_LIVE_GROUPS = 2048;
constexpr int FEW = 128;                    // tokens, of which all pairs can be compared
constexpr int MAX_GROUPED_VOCAB = 1 << 19;  // past it, a group is a whole tile

// What the first block of a team, its leader, asks of all.
struct Order {
  enum Kind { DISMISS, COUNT_LEVELS, COUNT_BINS, WEIGH_BINS, SPLIT } kind;
  u32 low, high;  // a band of keys
  float best;
};

// What lies above a band of keys, and in it.
struct Census {
  u32 above, members, lowest, highest;
};

struct Crossing {
  u64 before;  // the running sum up to it
  int index;
};

struct Workspace {
  u32 level_counts[LEVELS];
  u64 bins[BINS];
  u64 candidates[MAX_CANDIDATES];  // ranks; at other times, any long list of sums
  u64 few_ranks[FEW], few_measures[FEW];
  unsigned short live_groups[MAX_LIVE_GROUPS];
  unsigned char by_token[FEW];
  Order order;
  Census census;
  Crossing crossing;
  u64 chosen;
  u32 live_count, padding;
};
static_assert(sizeof(Workspace) == 51392, "testbed/backends/gpu_sampling.py must know this size");

DEVICE Workspace& workspace() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return *(Workspace*)dynamic_shared;
}

// The part of shared memory that grows with the vocabulary. A tile's entries are first written in
// the block that owns it.
struct Summaries {
  int tiles, group_size, quads;
  float4* group_best;  // four groups' maxima in each of `quads`
  u64* tile_mass;
  u32 *tile_best, *tile_members;

  DEVICE explicit Summaries(int vocab) : tiles(tiles_in(vocab)) {
    bool grouped = vocab <= MAX_GROUPED_VOCAB;
    group_size = grouped ? GROUP : TILE, quads = grouped ? tiles * 8 : (tiles + 3) / 4;
    group_best = (float4*)(&workspace() + 1);
    tile_mass = (u64*)(group_best + quads);
    tile_best = (u32*)(tile_mass + tiles);
    tile_members = tile_best + tiles;
  }
};

DEVICE void clear_levels() { FOR_EACH_IN_BLOCK(i, LEVELS / 4)((uint4*)workspace().level_counts)[i] = {}; }
DEVICE void clear_census() {
  if (threadIdx.x == 0) workspace().census = {0, 0, ~0u, 0}, workspace().live_count = 0;
}

// As two words, since only 32-bit atomics are native in shared memory.
DEVICE void atomic_add_wide(u64* sum, u64 value) {
  u32* words = (u32*)sum;
  u32 before = atomicAdd(words, u32(value));
  u32 high = u32((value + before) >> 32);
  if (high) atomicAdd(words + 1, high);
}

// The running sum of an array in shared memory, of which each thread takes a stretch.
template <class T> struct RunningSum {
  const T* items;
  int first, end;
  T mine = 0, of_warp, before_warp, total;

  DEVICE RunningSum(const T* items, int n) : items(items) {
    int stretch = divide_by_power(n + blockDim.x - 1, blockDim.x);
    first = threadIdx.x * stretch, end = min(first + stretch, n);
#pragma unroll 1
    for (int i = first; i < end; i++) mine += items[i];
    of_warp = warp_sum(mine);
    T of_each = of_each_warp(of_warp, T(0));
    total = warp_sum(of_each), before_warp = warp_sum(lane_id() < warp_id() ? of_each : T(0));
  }

  // Where the sum first exceeds `target`, which is less than the total. Only one warp searches.
  DEVICE Crossing exceeds(T target) const {
    if (target - before_warp < of_warp) {
      T before = before_warp + warp_inclusive_sum(mine) - mine;
      if (target - before < mine) {
        int i = first;
#pragma unroll 1
        for (; i + 1 < end && before + items[i] <= target; i++) before += items[i];
        workspace().crossing = {before, i};
      }
    }
    __syncthreads();
    return workspace().crossing;
  }
};

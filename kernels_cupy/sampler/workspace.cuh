// A row's shared memory, and the team of blocks that works on the row.
// The team is a cluster. Its first block leads: the others only read their share of the tiles for
// it, and write what they find into its shared memory. Without clusters a team is one block.
#pragma once
#include "row.cuh"

#if __CUDA_ARCH__ >= 900 || HAS_CLUSTERS
DEVICE int team_size() { return __clusterSizeInBlocks(); }
DEVICE int team_place() { return __clusterRelativeBlockRank(); }
template <class T> DEVICE T* in_block(T* mine, int place) { return (T*)__cluster_map_shared_rank(mine, place); }
DEVICE void team_started() { if (team_size() > 1) __cluster_barrier_arrive_relaxed(); }
DEVICE void team_arrive() { if (team_size() > 1) __cluster_barrier_arrive(); }
DEVICE void team_wait() { if (team_size() > 1) __cluster_barrier_wait(); else __syncthreads(); }
#else
DEVICE int team_size() { return 1; }
DEVICE int team_place() { return 0; }
template <class T> DEVICE T* in_block(T* mine, int) { return mine; }
DEVICE void team_started() {}
DEVICE void team_arrive() {}
DEVICE void team_wait() { __syncthreads(); }
#endif

DEVICE void team_sync() { team_arrive(), team_wait(); }
template <class T> DEVICE T* in_leader(T* mine) { return in_block(mine, 0); }
DEVICE int team_line() { return blockIdx.x >> (__ffs(team_size()) - 1); }
DEVICE int first_tile() { return warp_id() * team_size() + team_place(); }
DEVICE int tile_step() { return warp_count() * team_size(); }

constexpr int BINS = 2048;
constexpr int MAX_CANDIDATES = 4096;
constexpr int MAX_LIVE_GROUPS = 2048;
constexpr int MAX_FINALISTS = 128;        // few enough to compare all pairs
constexpr int MAX_GROUPED_VOCAB = 1 << 19;  // past it, a tile stands in for its groups

// What the leader asks of its team.
struct Order {
  enum Kind { DISMISS, COUNT_BINS, WEIGH_BINS, SPLIT } kind;
  u32 low, high;  // a band of keys
  int by_level;
  float best;
};

// The 64-bit sums of shared memory are two words, since only 32-bit atomics are native there.
DEVICE void atomic_add_wide(u64* sum, u64 value) {
  u32* words = (u32*)sum;
  u32 before = atomicAdd(words, u32(value));
  u32 high = u32((value + before) >> 32);
  if (high) atomicAdd(words + 1, high);
}

struct Crossing {
  int index;   // -1 if the sum never exceeds the target
  u64 before;  // the sum up to it
};

// Its size is repeated in testbed/backends/gpu_sampling.py.
struct Workspace {
  u64 bins[BINS];  // all zero between uses
  u64 candidates[MAX_CANDIDATES];
  u64 finalists[MAX_FINALISTS], finalist_measures[MAX_FINALISTS];
  unsigned short live_groups[MAX_LIVE_GROUPS];
  u64 chosen;
  Crossing crossing;
  Order order;
  u32 candidate_count, finalist_count, live_count;
  u32 count_above, lowest_member, highest_member;
  u32 padding[15];
};
static_assert(sizeof(Workspace) == 55424, "the launcher must know this size");

DEVICE Workspace& workspace() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return *(Workspace*)dynamic_shared;
}

// The part of shared memory that grows with the vocabulary.
struct Summaries {
  int tiles, groups, group_size;
  u64* tile_mass;
  u32 *tile_members, *tile_best, *group_best;

  DEVICE explicit Summaries(int vocab) : tiles(tiles_in(vocab)) {
    bool grouped = vocab <= MAX_GROUPED_VOCAB;
    groups = grouped ? tiles * WARP : tiles, group_size = grouped ? GROUP : TILE;
    tile_mass = (u64*)(&workspace() + 1);
    tile_members = (u32*)(tile_mass + tiles);
    tile_best = tile_members + tiles;
    group_best = tile_best + (grouped ? tiles : 0);
  }
};

DEVICE void clear_bins() {
  FOR_EACH_IN_BLOCK(i, BINS) workspace().bins[i] = 0;
}

// The first i < n at which the running sum of `measure(i)` exceeds `target_for(total)`.
template <class Measure, class Target> DEVICE Crossing find_crossing(int n, Measure measure, Target target_for) {
  int share = (n + blockDim.x - 1) >> (__ffs(blockDim.x) - 1);
  int i = threadIdx.x * share, end = min(i + share, n);
  u64 mine = 0, total;
#pragma unroll 2
  for (int j = i; j < end; j++) mine += measure(j);
  u64 before = block_exclusive_sum(mine, total), target = target_for(total);
  if (target >= total) return {-1, total};
  if (before <= target && target - before < mine) {
#pragma unroll 1
    for (; i + 1 < end; i++) {
      u64 next = before + measure(i);
      if (next > target) break;
      before = next;
    }
    workspace().crossing = {i, before};
  }
  __syncthreads();
  return workspace().crossing;
}

// The shared memory of a block, and the search of a running sum in it.
#pragma once
#include "row.cuh"
#include "cluster.cuh"

constexpr int LEVELS = 2048;
constexpr int BINS = 512;
constexpr int MAX_CANDIDATES = 4096;
constexpr int MAX_LIVE_GROUPS = 2048;
constexpr int FEW = 128;  // tokens, of which all pairs can be compared

// A LARGE vocabulary, of over 2^19 tokens, has too many groups: each is then a whole tile.
constexpr int MAX_TILES = LARGE ? MAX_VOCAB / TILE : 512, GROUP_SIZE = LARGE ? TILE : GROUP;

// What lies above a band of keys, and in it.
struct __align__(16) Census {
  u32 above, members, lowest, highest;
};

struct Crossing {
  u64 before;  // the running sum up to it
  int index;
};

struct Limits {
  u32 floor;     // no token under it matters
  u32 likely;    // min-p's floor
  u64 row_mass;  // 0 unless top-p is a share of the whole row

  DEVICE u64 target(const Settings& f, u64 top_k_mass) const {
    return f.top_p < 1 ? top_p_target(f.top_p, row_mass ? row_mass : top_k_mass) : NO_TARGET;
  }
};

struct Workspace {
  u32 level_counts[LEVELS];
  union {
    u64 bins[BINS];
    unsigned short live_groups[MAX_LIVE_GROUPS];
  };
  u64 candidates[MAX_CANDIDATES];  // ranks
  u64 few_ranks[FEW], few_measures[FEW];
  unsigned char by_token[FEW];
  Census census;
  Crossing crossing;
  Settings settings;
  Scale scale;
  Row row;
  Limits limits;  // for a sweep
  u64 uniform, chosen, raw_total, inbox;
  int output;  // quicker to read than to work out again
  u32 live_count, finalists, has_top;
  u32 row_best_key, raw_row_best_key;
  u32 called;  // by the first block, for a sweep
};
constexpr int WORKSPACE_BYTES = 51584;  // as in testbed/backends/sampler_geometry.py
static_assert(sizeof(Workspace) <= WORKSPACE_BYTES);

DEVICE Workspace& workspace() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return *(Workspace*)dynamic_shared;
}

// What a pass found in a tile.
struct __align__(16) Finding {
  u64 mass;
  u32 best, members;
};

// The part of shared memory that grows with the vocabulary.
struct Summaries {
  int tiles, quads;
  int own_start, own_end;  // this block's tiles
  int first_tile;          // this warp's
  float owners_per_tile;
  float4* group_best;  // four groups' maxima in each of `quads`
  Finding* found;      // of this block's own tiles
  Finding* raw_found;  // the same for the unedited row at temperature 1
  u64* tile_mass;

  DEVICE explicit Summaries(int vocab) : tiles(tiles_in(vocab)) {
    int share = cluster_share(tiles);
    own_start = block_in_cluster() * share, own_end = min(own_start + share, tiles),
    owners_per_tile = about_one_over(share);
    // The broadcast shows the compiler that a warp's lanes stay together in a loop over tiles.
    first_tile = own_start + warp_broadcast(warp_id(), 0);
    quads = LARGE ? (tiles + 3) / 4 : tiles * 8;
    found = (Finding*)((char*)&workspace() + WORKSPACE_BYTES);
    group_best = (float4*)(found + tiles);
    tile_mass = (u64*)(group_best + quads);
    raw_found = (Finding*)(tile_mass + 2 * tiles);  // last, since only raw logprobs get room for it
  }
  DEVICE int owner_of(int tile) const { return int((tile + 0.5f) * owners_per_tile); }
  // The rest of every tile's finding, once the cluster's have been gathered.
  DEVICE u32* tile_best() const { return (u32*)(tile_mass + tiles); }
  DEVICE u32* tile_members() const { return tile_best() + tiles; }
};

// A thread always has the same tiles here and in a running sum, so it needs no barrier between
// them.
constexpr int TILES_A_THREAD = (MAX_TILES + THREADS - 1) / THREADS;
#define FOR_EACH_TILE(tile, s)                                                               \
  _Pragma("unroll") for (int j = 0, tile = threadIdx.x * TILES_A_THREAD; j < TILES_A_THREAD; \
                         j++, tile++) if (tile < s.tiles)
#define FOR_EACH_OWN_TILE(tile, s) \
  _Pragma("unroll 1") for (int tile = s.first_tile; tile < s.own_end; tile += warp_count())

DEVICE void clear_levels() {
#pragma unroll
  for (int i = 0; i < LEVELS / 4; i += THREADS)
    ((uint4*)workspace().level_counts)[i + threadIdx.x] = {};
}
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

// The running sum of `item(i)` for i under SIZE. Each thread holds a stretch of it in registers.
template <class T, int SIZE>
struct RunningSum {
  static constexpr int STRETCH = (SIZE + THREADS - 1) / THREADS;
  T through[STRETCH], before, total;

  template <class Item>
  DEVICE explicit RunningSum(Item item) {
#pragma unroll
    for (int j = 0; j < STRETCH; j++) {
      int i = threadIdx.x * STRETCH + j;
      through[j] = SIZE >= THREADS || i < SIZE ? item(i) : 0;
    }
#pragma unroll
    for (int j = 1; j < STRETCH; j++) through[j] += through[j - 1];
    // One barrier is enough, since another always comes before the next running sum.
    __shared__ T of_warps[WARP];
    T mine = through[STRETCH - 1], through_me = warp_inclusive_sum(mine);
    if (lane_id() == WARP - 1) of_warps[warp_id()] = through_me;
    __syncthreads();
    T of_warp = lane_id() < warp_count() ? of_warps[lane_id()] : 0;
    total = warp_sum(of_warp);
    before = warp_sum(lane_id() < warp_id() ? of_warp : 0) + through_me - mine;
  }

  // Where the sum first exceeds `target`, which is less than the total.
  DEVICE Crossing exceeds(T target) const {
    T left = target - before;
    if (left < through[STRETCH - 1]) {
      Crossing found = {before, int(threadIdx.x) * STRETCH};
#pragma unroll
      for (int j = 0; j < STRETCH - 1; j++)
        if (through[j] <= left) found = {before + through[j], found.index + 1};
      workspace().crossing = found;
    }
    __syncthreads();
    return workspace().crossing;
  }
};

template <class T>
DEVICE RunningSum<T, MAX_TILES> running_sum_of_tiles(const Summaries& s, const T* items) {
  return RunningSum<T, MAX_TILES>([&](int i) { return i < s.tiles ? items[i] : 0; });
}

// The further passes that a cluster makes over a row whose kept set is too large to list.
#pragma once
#include "listing.cuh"

// Ends a pass that made a histogram: each block adds up a slice of it, and reads the other slices.
template <class T>
DEVICE void merge(T* sums, int n) {
  if (cluster_size() > 1) {
    cluster_publish();
    constexpr int PER_LOAD = sizeof(uint4) / sizeof(T);
    u32 loads = cluster_share(n / PER_LOAD);
    int first = block_in_cluster() * loads * PER_LOAD;
    FOR_EACH_IN_BLOCK (j, min(int(loads * PER_LOAD), n - first)) {
      int i = first + j;
      T sum = 0;
#pragma unroll
      for (int block = 0; block < MAX_CLUSTER; block++)
        sum += block < cluster_size() ? in_block(sums, block)[i] : 0;
      sums[i] = sum;
    }
    cluster_publish();
    FOR_EACH_IN_BLOCK (i, n / PER_LOAD) {
      int owner = i / loads;
      if (owner != block_in_cluster()) ((uint4*)sums)[i] = in_block((uint4*)sums, owner)[i];
    }
  }
  __syncthreads();
  cluster_release();
}

// Without the barrier, ptxas moves each load down to its use, and the warp waits four times.
DEVICE void read_tile(Packs& x, const Row& row, int tile) {
  row.read(x, InTile{tile});
  __syncwarp();
}

DEVICE void count_levels(const Row& row, const Summaries& s, const Scale& scale, u32 floor) {
  u32* counts = workspace().level_counts;
  cluster_reclaim();
  clear_levels();
  __syncthreads();
  FOR_EACH_OWN_TILE (tile, s) {
    if (s.found[tile].best < floor) continue;
    Packs x;
    read_tile(x, row, tile);
#pragma unroll
    for (int i = 0; i < GROUP; i++) atomicAdd(counts + level_of(scale, x[i / PACK][i % PACK]), 1);
  }
  merge(counts, LEVELS);
}

// An exact histogram. A run in one bin costs one atomic, where it would queue at one address.
DEVICE void fill_bins(const Row& row, const Summaries& s, const Scale& scale, By by,
                      const Bins& bins) {
  u64* sums = workspace().bins;
  cluster_reclaim();
  FOR_EACH_IN_BLOCK (i, BINS) sums[i] = 0;
  __syncthreads();
  int bin = 0;
  u64 run = 0;
  FOR_EACH_OWN_TILE (tile, s) {
#pragma unroll 1
    for (int p = 0; p < 4 && s.found[tile].best >= bins.low; p++) {
      float x[1][PACK];
      row.read(x, [&](int) { return InTile{tile}(p); });
#pragma unroll
      for (int i = 0; i < PACK; i++) {
        u32 key = key_of(x[0][i]);
        if (key < bins.low) continue;
        if (bins.of(key) != bin) atomic_add_wide(sums + bin, run), run = 0;
        bin = bins.of(key), run += measure_of(by, scale, x[0][i]);
      }
    }
  }
  atomic_add_wide(sums + bin, run);
  merge(sums, BINS);
}

// Weighs and counts the tokens above the band, tile by tile, and lists the band's members.
DEVICE void split_at_band(const Row& row, const Summaries& s, const Scale& scale, u32 low,
                          u32 high) {
  cluster_reclaim();
  __syncthreads();
  clear_census();
  __syncthreads();
  float floor = threshold(low), ceiling = threshold(min(high, HIGHEST_KEY) + 1);
  float lowest = -masked(), highest = masked();
  auto seen = [&](float x) { lowest = fminf(lowest, x), highest = fmaxf(highest, x); };
  u32 count_above = 0;
  FOR_EACH_OWN_TILE (tile, s) {
    u64 mass = 0;
    u32 members = 0;
    if (s.found[tile].best >= low) {
      Packs x;
      read_tile(x, row, tile);
      u32 above = reaching(x, ceiling);
      members = reaching(x, floor) & ~above, count_above += __popc(above);
#pragma unroll
      for (int i = 0; i < GROUP; i++) {
        float logit = x[i / PACK][i % PACK];
        mass += scale.weight_if(logit >= ceiling, logit);
      }
      auto token_of = [&](u32 bit) { return InTile{tile}(bit / PACK) + bit % PACK; };
      if (!add_candidates(row, members, token_of, seen)) {
        // Read again, since keeping the tile in registers until here would spill.
#pragma unroll 1
        for (int p = 0; p < 4; p++) {
          float again[1][PACK];
          row.read(again, [&](int) { return InTile{tile}(p); });
#pragma unroll
          for (int i = 0; i < PACK; i++)
            if (members >> (p * PACK + i) & 1) seen(again[0][i]);
        }
      }
    }
    mass = warp_sum(mass), members = warp_sum(u32(__popc(members)));
    if (lane_id() == 0) s.found[tile].mass = mass, s.found[tile].members = members;
  }
  Census& census = workspace().census;
  count_above = warp_sum(count_above);
  u32 low_key = ~warp_max(~key_of(lowest)), high_key = warp_max(key_of(highest));
  if (lane_id() == 0)
    atomicAdd(&census.above, count_above), atomicMin(&census.lowest, low_key),
        atomicMax(&census.highest, high_key);
}

// Ends that pass. Each block's list gains the members that the others found.
DEVICE Census gather_split(const Summaries& s) {
  cluster_publish();
  Workspace& w = workspace();
  Census each = lane_id() < cluster_size() ? *in_block(&w.census, lane_id()) : Census{0, 0, ~0u, 0};
  FOR_EACH_TILE (tile, s) take_finding(s, tile, in_block(s.found, s.owner_of(tile))[tile]);
  Census all = {warp_sum(each.above), warp_sum(each.members), ~warp_max(~each.lowest),
                warp_max(each.highest)};
  // In a small cluster several warps copy from each block, since a remote load is slow.
  int block_bits = 32 - __clz(cluster_size() - 1), step = (MAX_CLUSTER >> block_bits) * WARP;
#pragma unroll 1
  for (int j = warp_id(); j < MAX_CLUSTER && all.members <= MAX_CANDIDATES; j += warp_count()) {
    int block = j & (1 << block_bits) - 1;
    u64* to = w.candidates +
              warp_sum(lane_id() < block || lane_id() == block_in_cluster() ? each.members : 0);
    int count = block == block_in_cluster() ? 0 : warp_broadcast(each.members, block);
#pragma unroll 1
    for (int i = (j >> block_bits) * WARP + lane_id(); i < count; i += 2 * step) {
      int second = i + step < count ? i + step : i;  // two loads go out before either is stored
      u64 a = in_block(w.candidates, block)[i], b = in_block(w.candidates, block)[second];
      to[i] = a, to[second] = b;
    }
  }
  __syncthreads();
  cluster_release();
  return all;
}

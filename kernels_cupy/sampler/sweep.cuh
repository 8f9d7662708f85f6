// The further passes that a team makes over a row whose kept set is too large to list. The leader
// gives an order, and every block carries it out on its own tiles.
#pragma once
#include "scan.cuh"

// Adds up a histogram over the team, a slice in each block, and brings the slices to the leader.
template <class T> DEVICE void merge(T* sums, int n) {
  team_sync();
  if (team_size() == 1) return;
  int slice = divide_by_power(n, team_size());
  FOR_EACH_IN_BLOCK(j, slice) {
    int i = team_place() * slice + j;
    T sum = 0;
#pragma unroll 8
    for (int place = 0; place < team_size(); place++) sum += in_block(sums, place)[i];
    sums[i] = sum;
  }
  team_sync();
  if (team_place()) return;
#pragma unroll 4
  for (int i = slice + threadIdx.x; i < n; i += blockDim.x) sums[i] = in_block(sums, divide_by_power(i, slice))[i];
  __syncthreads();
}

DEVICE void count_levels(const Row& row, const Summaries& s, const Scale& scale, u32 floor) {
  u32* counts = workspace().level_counts;
  clear_levels();
  __syncthreads();
#pragma unroll 1
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
    if (s.tile_best[tile] < floor) continue;
    Packs x;
    row.load_tile(x, tile);
#pragma unroll
    for (int i = 0; i < GROUP; i++) atomicAdd(counts + level_of(scale, x[i / PACK][i % PACK]), 1);
  }
  merge(counts, LEVELS);
}

// An exact histogram. A run in one bin costs one atomic, where it would queue at one address.
DEVICE void fill_bins(const Row& row, const Summaries& s, const Scale& scale, By by, const Bins& bins) {
  u64* sums = workspace().bins;
  FOR_EACH_IN_BLOCK(i, BINS) sums[i] = 0;
  __syncthreads();
  int bin = 0;
  u64 run = 0;
#pragma unroll 1
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
#pragma unroll 1
    for (int p = 0; p < 4 && s.tile_best[tile] >= bins.low; p++) {
      float x[1][PACK];
      row.load(x, Row::lane_start(tile) + p * Row::LANE_STEP, 0);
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
DEVICE void split_at_band(const Row& row, const Summaries& s, const Scale& scale, u32 low, u32 high) {
  clear_census();
  __syncthreads();
  float floor = threshold(low), ceiling = threshold(high + 1), lowest = -masked(), highest = masked();
  auto seen = [&](float x) { lowest = fminf(lowest, x), highest = fmaxf(highest, x); };
  u32 count_above = 0;
#pragma unroll 1
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
    u64 mass = 0;
    u32 members = 0, above = 0;
    if (s.tile_best[tile] >= low) {
      Packs x;
      row.load_tile(x, tile);
#pragma unroll
      for (int i = 0; i < GROUP; i++) {
        float logit = x[i / PACK][i % PACK];
        if (logit >= floor) members |= 1u << i;
        if (logit >= ceiling) above |= 1u << i;
        mass += scale.weight_if(logit >= ceiling, logit);
      }
      members &= ~above, count_above += __popc(above);
      if (!add_candidates(row, members, Row::lane_start(tile), Row::LANE_STEP, seen)) {
#pragma unroll
        for (int i = 0; i < GROUP; i++)
          if (members >> i & 1) seen(x[i / PACK][i % PACK]);
      }
    }
    mass = warp_sum(mass), members = warp_sum(u32(__popc(members)));
    if (lane_id() == 0) s.tile_mass[tile] = mass, s.tile_members[tile] = members;
  }
  Census& census = workspace().census;
  count_above = warp_sum(count_above);
  u32 low_key = ~warp_max(~key_of(lowest)), high_key = warp_max(key_of(highest));
  if (lane_id() == 0) atomicAdd(&census.above, count_above), atomicMin(&census.lowest, low_key), atomicMax(&census.highest, high_key);
  team_sync();
}

// Brings what `split_at_band` found to the leader.
DEVICE Census gather_split(const Summaries& s) {
  Workspace& w = workspace();
  Census each = lane_id() < team_size() ? *in_block(&w.census, lane_id()) : Census{0, 0, ~0u, 0};
  Census all = {warp_sum(each.above), warp_sum(each.members), ~warp_max(~each.lowest), warp_max(each.highest)};
  if (team_size() == 1) return all;
  FOR_EACH_IN_BLOCK(tile, s.tiles) {
    u32 members = in_block(s.tile_members, owner_of(tile))[tile];
    s.tile_mass[tile] = in_block(s.tile_mass, owner_of(tile))[tile], s.tile_members[tile] = members;
  }
#pragma unroll 1
  for (int place = 1 + warp_id(); place < team_size() && all.members <= MAX_CANDIDATES; place += warp_count()) {
    u64* to = w.candidates + warp_sum(lane_id() < place ? each.members : 0);
    int count = warp_broadcast(each.members, place);
#pragma unroll 4
    for (int i = lane_id(); i < count; i += WARP) to[i] = in_block(w.candidates, place)[i];
  }
  __syncthreads();
  return all;
}

// Waits for the leader's next order and carries it out. False if it was to stop.
__device__ __noinline__ bool follow_order(Row row, Scale scale) {
  team_sync();
  Order order = *in_block(&workspace().order, 0);
  Summaries s(row.vocab);
  scale.best = order.best;
  if (order.kind == Order::DISMISS) return false;
  if (order.kind == Order::SPLIT) split_at_band(row, s, scale, order.low, order.high);
  else if (order.kind == Order::COUNT_LEVELS) count_levels(row, s, scale, order.low);
  else fill_bins(row, s, scale, order.kind == Order::WEIGH_BINS ? MASS : COUNT, {order.low, order.high});
  return true;
}

DEVICE void give_order(const Row& row, const Scale& scale, Order::Kind kind, u32 low, u32 high) {
  if (threadIdx.x == 0) workspace().order = {kind, low, high, scale.best};
  follow_order(row, scale);
}

// All that the other blocks do after the scan. No block leaves while another may read its memory.
DEVICE void serve_leader(const Row& row, const Scale& scale, bool takes_orders) {
  while (takes_orders && follow_order(row, scale)) {}
  team_sync();
}

// The leader's side of that. Between the two it can draw while the others wind down.
DEVICE void dismiss_team() {
  if (team_size() == 1) return;
  if (threadIdx.x == 0) workspace().order.kind = Order::DISMISS;
  team_arrive();
}
DEVICE void outlast_team(bool took_orders) {
  team_wait();
  if (took_orders && team_size() > 1) team_sync();
}

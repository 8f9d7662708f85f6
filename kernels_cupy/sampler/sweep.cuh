// The passes over a whole row, which the team shares: the scan that every row gets, and the two
// that a row gets when its kept set is too large to list.
#pragma once
#include "select.cuh"

// The best of the group whose four packs lie in neighbouring lanes. Lane l ends up with group
// (l % 4) * 8 + l / 4 of the tile.
DEVICE float group_max(const Packs& x) {
  auto trade = [](float a, float b, int bit) {
    bool upper = lane_id() & bit;
    return max_or_nan(upper ? b : a, __shfl_xor_sync(ALL_LANES, upper ? a : b, bit, WARP));
  };
  return trade(trade(pack_max(x[0]), pack_max(x[1]), 1), trade(pack_max(x[2]), pack_max(x[3]), 1), 2);
}

// One read of the row gives the leader each tile's best key, and if asked each group's, and each
// tile's sum. The leader may read them after `team_wait`.
DEVICE void scan(const Row& row, const Scale& scale, bool with_groups, bool with_sums) {
  Summaries s(row.vocab);
  u32* group_best = in_leader(s.group_best) + lane_id() % 4 * 8 + lane_id() / 4;
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
    Packs x;
    row.load_tile(x, tile);
    u32 of_group = key_of(group_max(x)), of_tile = warp_max(of_group);
    if (with_groups && s.group_size == GROUP) group_best[tile * WARP] = of_group;
    u64 sum = with_sums && of_tile >= LOWEST_KEY ? tile_sum(x, scale.beside(value_of(of_tile))) : 0;
    if (lane_id() == 0) {
      if (team_place()) s.tile_best[tile] = of_tile;
      in_leader(s.tile_best)[tile] = of_tile, in_leader(s.tile_mass)[tile] = sum;
    }
  }
  team_arrive();
}

// Lists the tokens whose bits are set in `members`, out of four packs `step` tokens apart.
DEVICE void add_candidates(Workspace& to, const Row& row, u32 members, int first, int step) {
  if (!members) return;
  u32 slot = atomicAdd(&to.candidate_count, __popc(members));
  if (slot + __popc(members) > MAX_CANDIDATES) return;
  for (; members; members &= members - 1) {
    int bit = __ffs(members) - 1, token = first + bit / PACK * step + bit % PACK;
    to.candidates[slot++] = rank_of(row.logit(token), token);
  }
}

// Each block adds up a slice of everyone's bins for the leader.
DEVICE void merge_bins() {
  team_sync();
  u64* bins = workspace().bins;
  int slice = BINS >> (__ffs(team_size()) - 1);
  for (int i = team_place() * slice + threadIdx.x; i < (team_place() + 1) * slice; i += blockDim.x) {
    u64 sum = 0;
#pragma unroll 4
    for (int place = 0; place < team_size(); place++) sum += in_block(bins, place)[i];
    in_leader(bins)[i] = sum;
  }
}

// A histogram of the tokens from `order.low` up.
DEVICE void fill_bins(const Row& row, const Scale& scale, const Order& order) {
  if (team_place()) clear_bins(), __syncthreads();
  Summaries s(row.vocab);
  Bins bins(order.low, order.high, order.by_level, scale);
  float floor = threshold(order.low);
  Tally tally;
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
    if (s.tile_best[tile] < order.low) continue;
    Packs x;
    row.load_tile(x, tile);
    const float* logits = x[0];
    if (bins.by_level && order.kind == Order::WEIGH_BINS) {
#pragma unroll
      for (int i = 0; i < GROUP; i++) tally.add(bins.level(logits[i]), logits[i] >= floor ? scale.weight(logits[i]) : 0);
      continue;
    }
    By by = order.kind == Order::WEIGH_BINS ? MASS : COUNT;
#pragma unroll
    for (int i = 0; i < GROUP; i++)
      if (logits[i] >= floor) tally.add(bins.of(key_of(logits[i]), logits[i]), measure_of(by, scale, logits[i]));
  }
  tally.flush();
  if (team_size() > 1) merge_bins();
}

// Weighs and counts the tokens above the band, tile by tile, and lists the band's members.
DEVICE void split_at_band(const Row& row, const Scale& scale, const Order& order) {
  Summaries s(row.vocab);
  Workspace& leader = *in_leader(&workspace());
  float floor = threshold(order.low), ceiling = threshold(order.high + 1);
  float lowest = -masked(), highest = masked();
  u32 count_above = 0;
  for (int tile = first_tile(); tile < s.tiles; tile += tile_step()) {
    u64 mass = 0;
    u32 member_count = 0;
    if (s.tile_best[tile] >= order.low) {
      Packs x;
      row.load_tile(x, tile);
      u32 members = 0;
#pragma unroll
      for (int i = 0; i < GROUP; i++) {
        float logit = x[i / PACK][i % PACK];
        bool above = logit >= ceiling;
        mass += scale.weight(above ? logit : masked()), count_above += above;
        if (!above && logit >= floor) members |= 1u << i, lowest = fminf(lowest, logit), highest = fmaxf(highest, logit);
      }
      add_candidates(leader, row, members, Row::lane_start(tile), Row::LANE_STEP);
      mass = warp_sum(mass), member_count = warp_sum(u32(__popc(members)));
    }
    if (lane_id() == 0) in_leader(s.tile_mass)[tile] = mass, in_leader(s.tile_members)[tile] = member_count;
  }
  count_above = warp_sum(count_above);
  u32 low_key = ~warp_max(~key_of(lowest)), high_key = warp_max(key_of(highest));
  if (lane_id() == 0 && first_tile() < s.tiles) {
    atomicAdd(&leader.count_above, count_above);
    atomicMin(&leader.lowest_member, low_key), atomicMax(&leader.highest_member, high_key);
  }
}

// Waits for the leader's next order and carries it out. False if it was to stop.
__device__ __noinline__ bool follow_order(Row row, Scale scale) {
  team_sync();
  Order order = workspace().order;
  if (order.kind == Order::DISMISS) return false;
  if (order.kind == Order::SPLIT) split_at_band(row, scale.beside(order.best), order);
  else fill_bins(row, scale.beside(order.best), order);
  team_sync();
  return true;
}

DEVICE void post(const Order& order) {
  if (threadIdx.x < team_size()) *in_block(&workspace().order, threadIdx.x) = order;
}

DEVICE void dismiss_team() {
  if (team_size() > 1) post({Order::DISMISS}), team_sync();
}

// The leader's search for the lowest rank that the filters keep. It takes one of two paths:
//  - listed: the groups' maxima give a floor, and the few tokens over it are listed and selected;
//  - swept: where too many tokens are over it, the team closes in on the cutoff pass by pass.
// Both leave each tile's kept weight in `tile_mass`.
#pragma once
#include "sweep.cuh"

constexpr int TOO_MANY = MAX_CANDIDATES + 1;

DEVICE u32 best_key(const Summaries& s) {
  u32 best = 0;
#pragma unroll 4
  for (int tile = lane_id(); tile < s.tiles; tile += WARP) best = max(best, s.tile_best[tile]);
  return warp_max(best);
}

// Turns the scan's tile sums into masses. Returns this thread's share of their total.
DEVICE u64 weigh_tiles(const Summaries& s, const Scale& scale) {
  u64 share = 0;
  FOR_EACH_IN_BLOCK(tile, s.tiles)
    share += s.tile_mass[tile] = scale.tile_mass(s.tile_mass[tile], value_of(s.tile_best[tile]));
  return share;
}

DEVICE u64 total_tile_mass(const Summaries& s) {
  u64 share = 0;
  FOR_EACH_IN_BLOCK(tile, s.tiles) share += s.tile_mass[tile];
  return block_sum(share);
}

// A key that at least `wanted` groups reach, and so at least as many tokens; or else `floor`.
DEVICE u32 floor_of_groups(const Summaries& s, const Scale& scale, u32 floor, int wanted) {
  Workspace& w = workspace();
  Bins bins(floor, key_of(scale.best), true, scale);
  FOR_EACH_IN_BLOCK(group, s.groups) {
    u32 key = s.group_best[group];
    if (key >= floor) atomicAdd((u32*)(w.bins + bins.of(key, value_of(key))), 1);
  }
  __syncthreads();
  Crossing found = pick_bin(wanted);
  if (found.index >= 0) bins.close_in(found.index, 0);
  return bins.low;
}

// Lists every token from `floor` up, reading only the groups that hold one.
DEVICE int list_candidates(const Row& row, const Summaries& s, u32 floor) {
  Workspace& w = workspace();
  if (threadIdx.x == 0) w.live_count = w.candidate_count = 0;
  __syncthreads();
  FOR_EACH_IN_BLOCK(group, s.groups) {
    if (s.group_best[group] < floor) continue;
    u32 slot = atomicAdd(&w.live_count, 1);
    if (slot < MAX_LIVE_GROUPS) w.live_groups[slot] = group;
  }
  __syncthreads();
  int live = w.live_count, split = __ffs(s.group_size / GROUP) - 1;
  float least = threshold(floor);
  FOR_EACH_IN_BLOCK(i, live <= MAX_LIVE_GROUPS ? live << split : 0) {
    int first = w.live_groups[i >> split] * s.group_size + (i & ((1 << split) - 1)) * GROUP;
    Packs x;
    row.load(x, first, PACK);
    u32 members = 0;
#pragma unroll
    for (int j = 0; j < GROUP; j++) members |= u32(x[j / PACK][j % PACK] >= least) << j;
    add_candidates(w, row, members, first, PACK);
  }
  __syncthreads();
  int n = live <= MAX_LIVE_GROUPS ? min(w.candidate_count, u32(TOO_MANY)) : TOO_MANY;
  __syncthreads();
  return n;
}

DEVICE u64 candidate_mass(int n, const Scale& scale, u64 cutoff) {
  u64 share = 0;
  FOR_EACH_IN_BLOCK(i, n) {
    u64 rank = workspace().candidates[i];
    if (rank >= cutoff) share += scale.weight(value_at(rank));
  }
  return block_sum(share);
}

DEVICE void add_to_tiles(const Summaries& s, int n, const Scale& scale, u64 cutoff) {
  FOR_EACH_IN_BLOCK(i, n) {
    u64 rank = workspace().candidates[i];
    if (rank >= cutoff) atomic_add_wide(s.tile_mass + token_at(rank) / TILE, scale.weight(value_at(rank)));
  }
  __syncthreads();
}

DEVICE void order_split(const Row& row, const Scale& scale, u32 low, u32 high) {
  Workspace& w = workspace();
  __syncthreads();
  if (threadIdx.x == 0) w.candidate_count = w.count_above = w.highest_member = 0, w.lowest_member = ~0u;
  post({Order::SPLIT, low, high, false, scale.best});
  follow_order(row, scale);
}

// Keeps the first `wanted` members of a band that holds only the logit x.
DEVICE u64 keep_ties(const Row& row, const Summaries& s, const Scale& scale, float x, u64 wanted) {
  Crossing tile = find_crossing(s.tiles, [&](int i) { return s.tile_members[i]; }, [&](u64) { return wanted - 1; });
  int first = tile.index * TILE;
  wanted -= tile.before;
  FOR_EACH_IN_BLOCK(i, tile.index + 1)
    s.tile_mass[i] += scale.weight(x) * (i < tile.index ? s.tile_members[i] : wanted);
  auto is_tie = [&](int i) { return flush(row.logit(first + i)) == x; };
  return rank_of(x, first + find_crossing(TILE, is_tie, [&](u64) { return wanted - 1; }).index);
}

// The rank at which the tokens from `floor` up reach `target`, or the floor if they never do.
__device__ __noinline__ u64 sweep_for_rank(Row row, Scale scale, u32 floor, By by, u64 target) {
  Workspace& w = workspace();
  Summaries s(row.vocab);
  for (Bins bins(floor, key_of(scale.best), true, scale);; bins = Bins(w.lowest_member, w.highest_member, false, scale)) {
    post({by == MASS ? Order::WEIGH_BINS : Order::COUNT_BINS, u32(bins.low), u32(bins.high), bins.by_level, scale.best});
    follow_order(row, scale);
    Crossing found = pick_bin(target);
    if (found.index < 0) return order_split(row, scale, floor, floor - 1), lowest_rank(floor);
    bins.close_in(found.index, 0);
    order_split(row, scale, bins.low, bins.high);

    u64 left = target - (by == MASS ? total_tile_mass(s) : w.count_above);
    int members = w.candidate_count;
    if (w.lowest_member == w.highest_member) {
      float x = value_of(w.lowest_member);
      return keep_ties(row, s, scale, x, (left - 1) / measure_of(by, scale, x) + 1);
    }
    if (members <= MAX_CANDIDATES) {
      u64 cutoff = select_rank(members, by, left, scale, w.lowest_member, w.highest_member);
      add_to_tiles(s, members, scale, cutoff);
      return cutoff;
    }
  }
}

// How many groups to try first for a nucleus. It decides the speed alone.
DEVICE int guess_nucleus(u64 row_mass) {
  float spread = fminf(row_mass * 0x1p-41f, 16);
  return int(48 * spread * spread * spread);
}

struct Cut {
  u64 cutoff, target;
  int listed;  // the number of candidates, if they hold the kept set; else TOO_MANY
};

// No token under `floor` is kept. `row_mass` is 0 unless top-p is a share of the whole row.
DEVICE Cut apply_filters(const Row& row, const Scale& scale, const Settings& f, u32 floor, u64 row_mass) {
  Summaries s(row.vocab);
  bool use_p = f.top_p < 1, nucleus = use_p && !f.top_k;
  u32 likely = min_p_floor(f.min_p, scale.best, f.temperature);
  if (!use_p || row_mass) floor = max(floor, likely);  // else top-p needs all that top-k keeps
  Cut cut = {0, row_mass ? top_p_target(f.top_p, row_mass) : NO_TARGET, TOO_MANY};

  // Top-k's floor is certain. A nucleus has none, so wider and wider guesses are tried.
  bool small = row.vocab <= MAX_CANDIDATES;
  int widest = small ? s.groups + 1 : min(MAX_LIVE_GROUPS * 7 / 8, s.groups / 2);
  int wanted = nucleus ? min(guess_nucleus(row_mass), widest) : f.top_k;
  for (bool hopeful = !nucleus || small || row_mass < 256 * ONE; hopeful; wanted = min(wanted * 8, widest)) {
    u32 bound = wanted && wanted < s.groups ? floor_of_groups(s, scale, floor, wanted) : floor;
    if (f.top_k) floor = bound;
    int n = list_candidates(row, s, bound);
    if (n == TOO_MANY) break;
    cut.cutoff = lowest_rank(floor);
    if (f.top_k && n > f.top_k) cut.cutoff = select_rank(n, COUNT, f.top_k, scale, bound, key_of(scale.best));
    if (use_p) {
      u64 mass = candidate_mass(n, scale, cut.cutoff);
      if (!row_mass) cut.target = top_p_target(f.top_p, mass);
      if (mass >= cut.target) {
        cut.cutoff = select_rank(n, MASS, cut.target, scale, bound, key_of(scale.best));
      } else if (bound > floor) {
        hopeful = wanted < widest;
        continue;
      }
    }
    cut.cutoff = max(cut.cutoff, lowest_rank(likely)), cut.listed = n;
    FOR_EACH_IN_BLOCK(tile, s.tiles) s.tile_mass[tile] = 0;
    __syncthreads();
    add_to_tiles(s, n, scale, cut.cutoff);
    return cut;
  }

  cut.cutoff = f.top_k ? sweep_for_rank(row, scale, floor, COUNT, f.top_k) : 0;
  if (use_p) {
    u64 mass = f.top_k ? total_tile_mass(s) : NO_TARGET;
    if (!row_mass) cut.target = top_p_target(f.top_p, mass);
    if (mass >= cut.target) cut.cutoff = sweep_for_rank(row, scale, floor, MASS, cut.target);
  }
  floor = max(floor, likely);
  if (cut.cutoff < lowest_rank(floor)) order_split(row, scale, floor, floor - 1), cut.cutoff = lowest_rank(floor);
  return cut;
}

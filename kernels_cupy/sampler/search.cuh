// The leader's search for a cutoff that too many tokens are over to list: it finds a band of keys
// around the cutoff, and lists only that. Each tile's kept weight ends up in `tile_mass`.
#pragma once
#include "sweep.cuh"

DEVICE u64 total_tile_mass(const Summaries& s) {
  u64 share = 0;
  FOR_EACH_IN_BLOCK(tile, s.tiles) share += s.tile_mass[tile];
  return block_sum(share);
}

DEVICE Census split(const Row& row, const Summaries& s, const Scale& scale, u32 low, u32 high) {
  give_order(row, scale, Order::SPLIT, low, high);
  return gather_split(s);
}

DEVICE u64 keep_from(const Row& row, const Summaries& s, const Scale& scale, u32 floor) {
  split(row, s, scale, floor, floor - 1);
  return lowest_rank(floor);
}

// Keeps the first `wanted` members of a band that holds only the logit x.
DEVICE u64 keep_ties(const Row& row, const Summaries& s, const Scale& scale, float x, u32 wanted) {
  Crossing tile = RunningSum<u32>(s.tile_members, s.tiles).exceeds(wanted - 1);
  wanted -= tile.before;
  FOR_EACH_IN_BLOCK(i, tile.index + 1) s.tile_mass[i] += scale.weight(x) * (i < tile.index ? s.tile_members[i] : wanted);
  u32* is_tie = workspace().level_counts;
  FOR_EACH_IN_BLOCK(i, TILE) is_tie[i] = flush(row.logit(tile.index * TILE + i)) == x;
  __syncthreads();
  return rank_of(x, tile.index * TILE + RunningSum<u32>(is_tie, TILE).exceeds(wanted - 1).index);
}

// Counting levels is several times as fast as weighing tokens, and nearly always finds the band.
// Knowing the row's mass cancels most of the error of taking each token at its level's middle.
DEVICE Bins guess_band(const Row& row, const Scale& scale, u32 floor, By by, u64 target, u64 row_mass) {
  Workspace& w = workspace();
  give_order(row, scale, Order::COUNT_LEVELS, row_mass ? scale.weightless_floor() : floor, 0);
  FOR_EACH_IN_BLOCK(level, LEVELS)
    w.candidates[level] = w.level_counts[level] * measure_of(by, scale, value_at_level(scale, level));
  __syncthreads();
  RunningSum<u64> estimate(w.candidates, LEVELS);
  if (row_mass) target = double(target) * (double(estimate.total) / double(row_mass));
  int level = target - 1 < estimate.total ? estimate.exceeds(target - 1).index : LEVELS - 1;
  u32 low = key_under_level(scale, level, 0.5f, floor), high = key_of(value_at_level(scale, max(level - 1, 0))) + 1;
  return {low, max(high, low)};
}

// The rank at which the tokens from `floor` up reach `target`, or the floor if they never do.
__device__ __noinline__ u64 search_row(Row row, Scale scale, u32 floor, By by, u64 target, u64 row_mass) {
  Summaries s(row.vocab);
  Bins band = guess_band(row, scale, floor, by, target, row_mass);
  for (bool certain = false;; certain = true) {
    Census in = split(row, s, scale, band.low, band.high);
    u64 above = by == MASS ? total_tile_mass(s) : in.above, left = target - above, inside = NO_TARGET;
    bool tied = in.lowest == in.highest, listed = in.members <= MAX_CANDIDATES;
    u64 each = measure_of(by, scale, value_of(in.lowest));
    if (tied || by == COUNT) inside = in.members * each;
    else if (listed) inside = candidate_mass(in.members, scale, 0);
    if (above < target && left <= inside) {
      if (tied) return keep_ties(row, s, scale, value_of(in.lowest), (left - 1) / each + 1);
      if (listed) {
        u64 cutoff = select_rank(in.members, by, left, scale, in.lowest, in.highest);
        add_to_tiles(s, in.members, scale, cutoff);
        return cutoff;
      }
      certain |= by == COUNT;
    } else if (above < target && band.low == floor) {
      break;
    }

    // The guess missed or the band is crowded: close in by an exact histogram.
    Bins bins = certain ? Bins(in.lowest, in.highest) : Bins(floor, key_of(scale.best));
    give_order(row, scale, by == MASS ? Order::WEIGH_BINS : Order::COUNT_BINS, bins.low, bins.high);
    RunningSum<u64> exact(workspace().bins, BINS);
    if (exact.total < target) break;
    band = bins.within(exact.exceeds(target - 1).index);
  }
  return keep_from(row, s, scale, floor);
}

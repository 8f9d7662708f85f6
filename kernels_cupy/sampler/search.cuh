// The search for a cutoff that too many tokens are over to list: it finds a band of keys around
// the cutoff, and lists only that. Each tile's kept weight ends up in `tile_mass`.
#pragma once
#include "sweep.cuh"

DEVICE u64 total_tile_mass(const Summaries& s) {
  u64 share = 0;
  FOR_EACH_TILE (tile, s) share += s.tile_mass[tile];
  return block_sum(share);
}

// Keeps the first `wanted` members of a band that holds only the logit x.
DEVICE u64 keep_ties(const Row& row, const Summaries& s, const Scale& scale, float x, u32 wanted) {
  Crossing tile = running_sum_of_tiles(s, s.tile_members()).exceeds(wanted - 1);
  wanted -= tile.before;
  FOR_EACH_TILE (i, s)
    if (i <= tile.index)
      s.tile_mass[i] += scale.weight(x) * (i < tile.index ? s.tile_members()[i] : wanted);
  int first = tile.index * TILE;
  RunningSum<u32, TILE> ties([&](int i) { return flush(row.logit(first + i)) == x; });
  return rank_of(x, first + ties.exceeds(wanted - 1).index);
}

struct Band {
  u32 low, high;
};

// Counting levels is several times as fast as weighing tokens, and nearly always finds the band.
// Knowing the row's mass cancels most of the error of taking each token at its level's middle.
DEVICE Band guess_band(const Row& row, const Summaries& s, const Scale& scale, u32 floor, By by,
                       u64 target, u64 row_mass) {
  count_levels(row, s, scale, row_mass ? scale.weightless_floor() : floor);
  RunningSum<u64, LEVELS> estimate([&](int level) {
    return workspace().level_counts[level] * measure_of(by, scale, value_at_level(scale, level));
  });
  if (row_mass) target = double(target) * (double(estimate.total) / double(row_mass));
  int level = target - 1 < estimate.total ? estimate.exceeds(target - 1).index : LEVELS - 1;
  u32 low = key_under_level(scale, level, 0.5f, floor),
      high = key_of(value_at_level(scale, max(level - 1, 0))) + 1;
  return {low, max(high, low)};
}

// The rank at which the tokens from `floor` up reach `target`, or the floor if they never do.
DEVICE u64 search_row(const Row& row, const Summaries& s, const Scale& scale, u32 floor, By by,
                      u64 target, u64 row_mass) {
  const Band empty = {floor, floor - 1};  // splitting at it weighs all from the floor up
  Band band = target == NO_TARGET ? empty : guess_band(row, s, scale, floor, by, target, row_mass);
  for (bool certain = false;; certain = true) {
    split_at_band(row, s, scale, band.low, band.high);
    Census in = gather_split(s);
    if (band.high < band.low) return lowest_rank(floor);

    u64 above = by == MASS ? total_tile_mass(s) : in.above, left = target - above,
        inside = NO_TARGET;
    bool tied = in.lowest == in.highest, listed = in.members <= MAX_CANDIDATES;
    u64 each = measure_of(by, scale, value_of(in.lowest));
    if (tied || by == COUNT)
      inside = in.members * each;
    else if (listed)
      inside = candidate_mass(in.members, scale, 0);
    if (above < target && left <= inside) {
      if (tied) return keep_ties(row, s, scale, value_of(in.lowest), (left - 1) / each + 1);
      if (listed) {
        u64 cutoff = select_rank(in.members, by, left, scale, in.lowest, in.highest);
        add_to_tiles(s, in.members, scale, cutoff);
        return cutoff;
      }
      certain |= by == COUNT;
    } else if (above < target && band.low == floor) {
      band = empty;
      continue;
    }

    // The guess missed or the band is crowded: close in by an exact histogram.
    Bins bins = certain ? Bins(in.lowest, in.highest) : Bins(floor, key_of(scale.best));
    fill_bins(row, s, scale, by, bins);
    auto exact = running_sum_of_bins();
    band = empty;
    if (exact.total < target) continue;
    bins = bins.within(exact.exceeds(target - 1).index);
    band = {u32(bins.low), u32(bins.high)};
  }
}

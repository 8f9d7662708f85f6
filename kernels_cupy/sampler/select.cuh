// Finding where a count or a mass, in rank order, reaches a target: by histograms that close in on
// it, and never by sorting.
#pragma once
#include "workspace.cuh"

enum By { COUNT, MASS };
DEVICE u64 measure_of(By by, const Scale& scale, float x) {
  return by == MASS ? scale.weight(x) : 1;
}

// Levels count down from the best logit, 64 for each halving of the weight, so they suit logits
// wherever those lie. The last level takes all the rest.
DEVICE int level_of(const Scale& scale, float x) {
  if (FROM_PROBS)
    return min((__float_as_uint(scale.best) - __float_as_uint(fmaxf(x, 0)) + 0x10000) >> 17,
               LEVELS - 1u);
  constexpr float ROUNDER = 0x1.8p23f;
  float level = __fmaf_rn(scale.best - x, 64 * scale.per_logit, ROUNDER);
  return __float_as_int(fminf(level, ROUNDER + LEVELS - 1)) - __float_as_int(ROUNDER);
}
DEVICE float value_at_level(const Scale& scale, float level) {
  if (FROM_PROBS) return __int_as_float(max(__float_as_int(scale.best) - int(level * 0x1p17f), 0));
  return scale.best + level * (scale.lowest_gap * (1.f / (127 * 64)));
}
// A key under all of `level` and `margin` levels more, but not under `floor`.
DEVICE u32 key_under_level(const Scale& scale, int level, float margin, u32 floor) {
  return level == LEVELS - 1 ? floor
                             : max(key_of(value_at_level(scale, level + 0.5f + margin)) - 1, floor);
}

// An even split of the keys or ranks from `low` to `high`, best first. Bin 0 takes all above.
struct Bins {
  u64 low, high;
  int shift;

  DEVICE Bins(u64 low, u64 high)
      : low(low), high(high), shift(64 - __clzll((high - low + (high - low + 1) / 256) / BINS)) {}
  DEVICE int of(u64 place) const { return place > high ? 0 : 1 + int((high - place) >> shift); }
  DEVICE Bins within(int bin) const {
    u64 top = high - (u64(bin - 1) << shift);
    return {top - min(top - low, (1ull << shift) - 1), top};
  }
};

DEVICE RunningSum<u64, BINS> running_sum_of_bins() {
  return RunningSum<u64, BINS>([](int i) { return workspace().bins[i]; });
}

// The rank at which the `n` candidates, with keys from `low` to `high`, reach `target`. They must.
DEVICE u64 select_rank(int n, By by, u64 target, const Scale& scale, u32 low, u32 high) {
  Workspace& w = workspace();
  Bins bins(lowest_rank(low), lowest_rank(high) | LAST_TOKEN);
  int finalists;
  while (true) {
    FOR_EACH_IN_BLOCK (i, BINS) w.bins[i] = 0;
    __syncthreads();
    if (threadIdx.x == 0) w.finalists = 0;
    FOR_EACH_IN_BLOCK (i, n) {
      u64 rank = w.candidates[i];
      if (rank < bins.low || rank > bins.high) continue;
      if (by == COUNT)
        atomicAdd((u32*)(w.bins + bins.of(rank)), 1);
      else
        atomic_add_wide(w.bins + bins.of(rank), scale.weight(value_at(rank)));
    }
    __syncthreads();
    Crossing found = running_sum_of_bins().exceeds(target - 1);
    bins = bins.within(found.index), target -= found.before;
    FOR_EACH_IN_BLOCK (i, n) {
      u64 rank = w.candidates[i];
      if (rank < bins.low || rank > bins.high) continue;
      u32 slot = atomicAdd(&w.finalists, 1);
      if (slot < FEW)
        w.few_ranks[slot] = rank, w.few_measures[slot] = measure_of(by, scale, value_at(rank));
    }
    __syncthreads();
    finalists = w.finalists;
    if (finalists <= FEW) break;

    // A crowded bin mostly holds ties, so its own keys narrow it far more than another round would.
    u32 highest = 0, lowest = ~0u;
    FOR_EACH_IN_BLOCK (i, n) {
      u64 rank = w.candidates[i];
      u32 key = rank >> TOKEN_BITS;
      if (rank >= bins.low && rank <= bins.high)
        highest = max(highest, key), lowest = min(lowest, key);
    }
    highest = block_max(highest), lowest = ~block_max(~lowest);
    bins = {max(bins.low, lowest_rank(lowest)), min(bins.high, lowest_rank(highest) | LAST_TOKEN)};
  }
  // Four lanes add up what comes before each finalist.
#pragma unroll 1
  for (int first = warp_id() * 8; first < finalists; first += warp_count() * 8) {
    int i = min(first + lane_id() / 4, finalists - 1);
    u64 rank = w.few_ranks[i], before = 0;
#pragma unroll 2
    for (int j = lane_id() % 4; j < finalists; j += 4)
      before += w.few_ranks[j] > rank ? w.few_measures[j] : 0;
    before = quad_sum(before);
    if (lane_id() == (i - first) * 4 && target - 1 - before < w.few_measures[i]) w.chosen = rank;
  }
  __syncthreads();
  return w.chosen;
}

DEVICE u64 candidate_mass(int n, const Scale& scale, u64 cutoff) {
  u64 share = 0;
  FOR_EACH_IN_BLOCK (i, n) {
    u64 rank = workspace().candidates[i];
    share += rank >= cutoff ? scale.weight(value_at(rank)) : 0;
  }
  return block_sum(share);
}

DEVICE void add_to_tiles(const Summaries& s, int n, const Scale& scale, u64 cutoff) {
  FOR_EACH_IN_BLOCK (i, n) {
    u64 rank = workspace().candidates[i];
    if (rank >= cutoff)
      atomic_add_wide(s.tile_mass + token_at(rank) / TILE, scale.weight(value_at(rank)));
  }
  __syncthreads();
}

// Finding where a running count or mass, in rank order, reaches a target: by histograms that
// close in on it, and never by sorting.
#pragma once
#include "workspace.cuh"

enum By { COUNT, MASS };
DEVICE u64 measure_of(By by, const Scale& scale, float x) { return by == MASS ? scale.weight(x) : 1; }

// A split of the places from `low` to `high` into bins, best first. A place is a key or a rank.
// The first split is by level, 48 bins for each halving of the weight, which suits logits wherever
// they lie. Later ones are even in the places, and put whatever is above `high` in bin 0.
struct Bins {
  u64 low, high;
  bool by_level;
  int shift;
  float best, per_logit;

  DEVICE Bins(u64 low, u64 high, bool by_level, const Scale& scale)
      : low(low), high(high), by_level(by_level && !FROM_PROBS),
        shift(64 - __clzll((high - low) / (BINS - 1))), best(scale.best), per_logit(48 * scale.per_logit) {}

  DEVICE int level(float x) const { return int(fminf((best - x) * per_logit, BINS - 1)); }
  DEVICE int even(u64 place) const { return place > high ? 0 : 1 + int((high - max(place, low)) >> shift); }
  DEVICE int of(u64 place, float x) const { return by_level ? level(x) : even(place); }

  // Narrows to places that take in all of `bin`. A rank has `token_bits` under its key.
  DEVICE void close_in(int bin, int token_bits) {
    if (by_level) {
      u64 over = key_of(best - (bin - 0.01f) / per_logit), under = key_of(best - (bin + 1.01f) / per_logit);
      high = min(high, ((over + 2) << token_bits) - 1);
      if (bin < BINS - 1) low = max(low, (under - 1) << token_bits);
    } else {
      high -= u64(bin - 1) << shift;
      low = high - min(high - low, (1ull << shift) - 1);
    }
    by_level = false, shift = 64 - __clzll((high - low) / (BINS - 1));
  }
};

// Adds to the bins. A run of equal logits costs one atomic, where it would queue at one address.
struct Tally {
  int bin = 0;
  u64 sum = 0;

  DEVICE void flush() const { if (sum) atomic_add_wide(workspace().bins + bin, sum); }
  DEVICE void add(int to, u64 measure) {
    if (to != bin) flush(), sum = 0;
    bin = to, sum += measure;
  }
};

// The bin in which the sum reaches `target`. The caller's barrier comes before; it clears the bins.
DEVICE Crossing pick_bin(u64 target) {
  const u64* bins = workspace().bins;
  Crossing found = find_crossing(BINS, [&](int i) { return bins[i]; }, [&](u64) { return target - 1; });
  clear_bins();
  return found;
}

// The rank at which the `n` candidates, with keys from `low` to `high`, reach `target`. They must.
__device__ __noinline__ u64 select_rank(int n, By by, u64 target, Scale scale, u32 low, u32 high) {
  Workspace& w = workspace();
  Bins bins(lowest_rank(low), lowest_rank(high) | LAST_TOKEN, high == key_of(scale.best), scale);
  int finalists;
  Crossing found = {0, 0};
  for (bool few = n <= MAX_FINALISTS;; bins.close_in(found.index, TOKEN_BITS)) {
    if (!few) {
      Tally tally;
      FOR_EACH_IN_BLOCK(i, n) {
        u64 rank = w.candidates[i];
        tally.add(bins.of(rank, value_at(rank)), rank < bins.low ? 0 : measure_of(by, scale, value_at(rank)));
      }
      tally.flush();
      __syncthreads();
      if (threadIdx.x == 0) w.finalist_count = 0;
      found = pick_bin(target);
    }
    FOR_EACH_IN_BLOCK(i, n) {
      u64 rank = w.candidates[i];
      if (!few && (rank < bins.low || bins.of(rank, value_at(rank)) != found.index)) continue;
      u32 slot = few ? i : atomicAdd(&w.finalist_count, 1);
      if (slot >= MAX_FINALISTS) continue;
      w.finalists[slot] = rank, w.finalist_measures[slot] = measure_of(by, scale, value_at(rank));
    }
    __syncthreads();
    finalists = few ? n : w.finalist_count;
    if (finalists <= MAX_FINALISTS) break;
  }
  // A quad of lanes adds up what comes before each finalist.
  for (int first = warp_id() * 8; first < finalists; first += warp_count() * 8) {
    int i = min(first + lane_id() / 4, finalists - 1);
    u64 rank = w.finalists[i], before = 0;
#pragma unroll 4
    for (int j = lane_id() % 4; j < finalists; j += 4) before += w.finalists[j] > rank ? w.finalist_measures[j] : 0;
    before += __shfl_xor_sync(ALL_LANES, before, 1, WARP);
    before += __shfl_xor_sync(ALL_LANES, before, 2, WARP);
    before += found.before;
    bool speaks = lane_id() == (i - first) * 4;
    if (speaks && before < target && target - before <= w.finalist_measures[i]) w.chosen = rank;
  }
  __syncthreads();
  return w.chosen;
}

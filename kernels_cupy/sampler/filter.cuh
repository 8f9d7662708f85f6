// From a scanned row with a filter on to its token, by the cheapest of three paths:
//  - few:    the groups' maxima give a floor that few tokens reach, and one warp finishes;
//  - listed: up to MAX_CANDIDATES reach it, and histograms of that list find the cutoff;
//  - swept:  more do, and the cluster reads the row again.
#pragma once
#include "draw.cuh"
#include "search.cuh"

// How many groups to try first for a nucleus. Like the other guesses here, it decides speed alone.
DEVICE int guess_nucleus(const Scale& scale, u64 row_mass, u64 target) {
  float spread = fminf(row_mass * 0x1p-41f, 4), cube = spread * spread * spread;
  int by_spread = max(int(cube * cube * spread), 48);
  if (by_spread < FEW / 2) return by_spread;
  // Weigh the groups' maxima, with their count in the low bits. They fall short of the target
  // where the best tokens share groups.
  const u32* counts = workspace().level_counts;
  RunningSum<u64, LEVELS> maxima([&](int level) {
    return counts[level] * (scale.weight(value_at_level(scale, level)) >> 12 << 16 | 1);
  });
  u64 goal = (target + (row_mass - target) / 8) >> 12;
  if (goal >= maxima.total >> 16) return __syncthreads(), by_spread;
  Crossing found = maxima.exceeds(goal << 16);
  return (found.before & 0xffff) + counts[found.index];
}

// Lists a superset of the kept tokens and raises the floor to it, or returns TOO_MANY.
DEVICE int shortlist(const Row& row, const Summaries& s, const Scale& scale, const Settings& f,
                     Limits& limits) {
  // Top-k's floor is certain. A nucleus has none, so wider and wider guesses are tried.
  bool nucleus = limits.row_mass && !f.top_k, small = row.vocab <= MAX_CANDIDATES;
  if (nucleus && !small && limits.row_mass > 256 * ONE && limits.likely == LOWEST_KEY)
    return TOO_MANY;
  int widest = small ? TOO_MANY : min(MAX_LIVE_GROUPS * 7 / 8, 2 * s.quads);
  count_groups(s, scale);
  int wanted = f.top_k ? f.top_k : MAX_VOCAB;
  if (nucleus) wanted = min(guess_nucleus(scale, limits.row_mass, limits.target(f, 0)), widest);
  for (;; wanted = min(wanted * 8, widest)) {
    u32 floor = floor_of_groups(s, scale, limits.floor, wanted);
    int n = list_candidates(row, s, floor);
    if (nucleus && n == TOO_MANY) return n;
    if (!nucleus || floor == limits.floor || candidate_mass(n, scale, 0) >= limits.target(f, 0))
      return limits.floor = floor, n;
    if (wanted == widest) return TOO_MANY;
    clear_census();
    __syncthreads();
  }
}

// The sums before each of a lane's four values, across the warp. Returns the total.
DEVICE u64 sums_before(const u64 (&values)[4], u64 (&before)[4]) {
  u64 mine = values[0] + values[1] + values[2] + values[3], through = warp_inclusive_sum(mine);
  before[0] = through - mine;
#pragma unroll
  for (int j = 1; j < 4; j++) before[j] = before[j - 1] + values[j - 1];
  return warp_broadcast(through, WARP - 1);
}

// Four lanes count how many candidates come before each one, by rank and by token.
DEVICE void sort_few(int n, const Scale& scale) {
  Workspace& w = workspace();
#pragma unroll 1
  for (int first = warp_id() * 8; first < n; first += warp_count() * 8) {
    int i = min(first + lane_id() / 4, n - 1);
    u64 rank = w.candidates[i];
    u32 places = 0;
#pragma unroll 4
    for (int j = lane_id() % 4; j < n; j += 4) {
      u64 other = w.candidates[j];
      places += (other > rank ? 1 : 0) +
                (u32(other) << 32 - TOKEN_BITS > u32(rank) << 32 - TOKEN_BITS ? FEW : 0);
    }
    places = quad_sum(places);
    if (lane_id() != (i - first) * 4) continue;
    int place = places % FEW;
    w.few_ranks[place] = rank, w.few_measures[place] = scale.weight(value_at(rank)),
    w.by_token[places / FEW] = place;
  }
  __syncthreads();
}

// Only the first warp gets the result.
DEVICE Draw draw_from_few(int n, const Settings& f, const Limits& limits, u64 u) {
  const Workspace& w = workspace();
  if (warp_broadcast(warp_id(), 0)) return {};
  int first = lane_id() * 4, top = f.top_k ? min(f.top_k, n) : n;
  u64 weights[4], before[4];
#pragma unroll
  for (int j = 0; j < 4; j++) weights[j] = first + j < top ? w.few_measures[first + j] : 0;
  u64 target = limits.target(f, sums_before(weights, before));
  u32 count = 0;
#pragma unroll
  for (int j = 0; j < 4; j++)
    count += first + j < top && before[j] < target &&
             w.few_ranks[first + j] >> TOKEN_BITS >= limits.likely;
  count = warp_sum(count);

#pragma unroll
  for (int j = 0; j < 4; j++)
    weights[j] =
        first + j < n && w.by_token[first + j] < count ? w.few_measures[w.by_token[first + j]] : 0;
  u64 total = sums_before(weights, before), point = __umul64hi(u, total);
  u32 passed = 0;
#pragma unroll
  for (int j = 0; j < 4; j++) passed += before[j] + weights[j] <= point;
  return {token_at(w.few_ranks[w.by_token[warp_sum(passed)]]), w.few_ranks[count - 1], total,
          target};
}

struct Cut {
  u64 cutoff, target;
};

DEVICE Cut cut_list(const Summaries& s, int n, const Scale& scale, const Settings& f,
                    const Limits& limits) {
  Cut cut = {lowest_rank(limits.floor), NO_TARGET};
  FOR_EACH_TILE (tile, s) s.tile_mass[tile] = 0;
#pragma unroll 1
  for (By by = COUNT; by <= MASS; by = By(by + 1)) {
    if (by == COUNT ? !f.top_k || n <= f.top_k : f.top_p == 1) continue;
    if (by == MASS) {
      u64 mass = candidate_mass(n, scale, cut.cutoff);
      if (mass < (cut.target = limits.target(f, mass))) continue;
    }
    cut.cutoff = select_rank(n, by, by == MASS ? cut.target : f.top_k, scale, limits.floor,
                             key_of(scale.best));
  }
  cut.cutoff = max(cut.cutoff, lowest_rank(limits.likely));
  __syncthreads();
  add_to_tiles(s, n, scale, cut.cutoff);
  return cut;
}

// Top-k, top-p and min-p in turn, each only if it keeps less than those before it.
DEVICE Cut cut_row(const Row& row, const Summaries& s, const Scale& scale, const Settings& f,
                   const Limits& limits) {
  enum { TOP_K, TOP_P, MIN_P };
  Cut cut = {0, NO_TARGET};
  // With top-k off, its pass still weighs what min-p keeps, if top-p is a share of that.
  bool starts_at_top_k = f.top_k || (f.top_p < 1 && !limits.row_mass);
#pragma unroll 1
  for (int filter = starts_at_top_k ? TOP_K : TOP_P; filter <= MIN_P; filter++) {
    u32 floor = limits.floor;
    u64 target = f.top_k ? f.top_k : NO_TARGET;
    if (filter == TOP_P) {
      u64 mass = starts_at_top_k ? total_tile_mass(s) : NO_TARGET - 1;
      target = cut.target = limits.target(f, mass);
      if (mass < target) continue;
    } else if (filter == MIN_P) {
      floor = max(floor, limits.likely), target = NO_TARGET;
      if (cut.cutoff >= lowest_rank(floor)) continue;
    }
    bool by_mass = filter == TOP_P;
    cut.cutoff = search_row(row, s, scale, floor, by_mass ? MASS : COUNT, target,
                            by_mass ? limits.row_mass : 0);
  }
  return cut;
}

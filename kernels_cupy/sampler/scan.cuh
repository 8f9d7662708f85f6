// The one pass that every row gets, and the floor that its maxima lead to.
#pragma once
#include "select.cuh"

// The best of the group whose four packs lie in neighbouring lanes. Lane l ends up with group
// (l % 4) * 8 + l / 4 of the tile.
DEVICE float group_max(const Stored<4>& stored, const Packs& x) {
  auto of_pack = [&](int p) { return pack_max(stored.words[p], x[p]); };
  auto trade = [](float a, float b, int bit) {
    bool upper = lane_id() & bit;
    return max_or_nan(upper ? b : a, __shfl_xor_sync(ALL_LANES, upper ? a : b, bit, WARP));
  };
  return trade(trade(of_pack(0), of_pack(1), 1), trade(of_pack(2), of_pack(3), 1), 2);
}

DEVICE Stored<4> fetch_own_tile(const Row& row, const Summaries& s, int tile) {
  // A float32 pack takes two loads, of which the second needs L1.
  constexpr bool STREAMED = RESIDENT > 1 && ITEM_BYTES == 2;
  Stored<4> stored;
  if (tile < s.own_end) stored = row.fetch_packs<4, STREAMED>(InTile{tile});
  return stored;
}

template <bool FETCH_EARLY>
DEVICE void scan_tiles(const Row& row, const Summaries& s, const Scale& scale, bool with_sums,
                       Stored<4> next) {
  float* group_best = (float*)s.group_best + lane_id() % 4 * 8 + lane_id() / 4;
  FOR_EACH_OWN_TILE (tile, s) {
    Stored<4> stored = next;
    if (FETCH_EARLY) next = fetch_own_tile(row, s, tile + warp_count());
    Packs x;
    row.unpack(x, stored, InTile{tile});
    float of_group = group_max(stored, x);
    if (!LARGE) group_best[tile * WARP] = of_group;
    u32 best = warp_max(key_of(of_group));
    u64 sum = with_sums && best >= LOWEST_KEY ? tile_sum(x, scale.beside(value_of(best))) : 0;
    if (lane_id() == 0) s.found[tile] = {sum, best};
    if (!FETCH_EARLY) next = fetch_own_tile(row, s, tile + warp_count());
  }
}

// Finds the best of each group and tile, and if asked each tile's sum. `first` is the warp's first
// tile. Where registers allow, a tile is fetched before the one ahead of it is worked on.
DEVICE void scan(const Row& row, const Summaries& s, const Scale& scale, bool with_sums,
                 const Stored<4>& first) {
  if (RESIDENT == 1 || (ITEM_BYTES == 2 && !EDITED && !FROM_PROBS && !with_sums))
    scan_tiles<true>(row, s, scale, with_sums, first);
  else
    scan_tiles<false>(row, s, scale, with_sums, first);
}

// Reads the team's findings. Returns the best key among this thread's tiles.
DEVICE u32 gather_tiles(const Summaries& s) {
  u32 best = 0;
  FOR_EACH_TILE (tile, s) {
    Finding found = team_size() > 1 ? in_block(s.found, s.owner_of(tile))[tile] : s.found[tile];
    s.tile_mass[tile] = found.mass, s.tile_best()[tile] = found.best,
    s.tile_members()[tile] = found.members;
    best = max(best, found.best);
  }
  return best;
}

// Ends the scan's pass. Returns the row's best key. Only a filter needs the groups, or more than
// the first block: without `with_groups`, the others are done and get 0.
DEVICE u32 gather_scan(const Summaries& s, bool with_groups) {
  team_publish();
  u32 best = with_groups || team_place() == 0 ? gather_tiles(s) : 0;
  if (with_groups && LARGE) {
    __syncthreads();
    FOR_EACH_IN_BLOCK (i, 4 * s.quads)
      ((float*)s.group_best)[i] = i < s.tiles ? value_of(s.tile_best()[i]) : masked();
  } else if (with_groups && team_size() > 1) {
    FOR_EACH_IN_BLOCK (i, s.quads / 2) {
      int j = i + s.quads / 2, owner_i = s.owner_of(i / 8), owner_j = s.owner_of(j / 8);
      float4 at_i = in_block(s.group_best, owner_i)[i], at_j = in_block(s.group_best, owner_j)[j];
      if (owner_i != team_place()) s.group_best[i] = at_i;
      if (owner_j != team_place()) s.group_best[j] = at_j;
    }
  }
  best = block_max(best);
  team_release();
  return best;
}

// Turns the scan's tile sums into masses. Returns this thread's share of their total.
DEVICE u64 weigh_tiles(const Summaries& s, const Scale& scale) {
  u64 share = 0;
  FOR_EACH_TILE (tile, s)
    share += s.tile_mass[tile] = scale.tile_mass(s.tile_mass[tile], value_of(s.tile_best()[tile]));
  return share;
}

// Counts the groups by the level of their best. The counts must be clear.
DEVICE void count_groups(const Summaries& s, const Scale& scale) {
  u32* counts = workspace().level_counts;
  FOR_EACH_IN_BLOCK (i, s.quads) {
    float4 best = s.group_best[i];
    atomicAdd(counts + level_of(scale, best.x), 1), atomicAdd(counts + level_of(scale, best.y), 1);
    atomicAdd(counts + level_of(scale, best.z), 1), atomicAdd(counts + level_of(scale, best.w), 1);
  }
  __syncthreads();
}

// A key that `wanted` groups reach, and so at least as many tokens; or else `floor`.
DEVICE u32 floor_of_groups(const Summaries& s, const Scale& scale, u32 floor, int wanted) {
  if (wanted > 4 * s.quads) return floor;
  int level = RunningSum<u32, LEVELS>([](int i) { return workspace().level_counts[i]; })
                  .exceeds(wanted - 1)
                  .index;
  return key_under_level(scale, level, 0.01f, floor);
}

// The one pass that every row gets, and the floor that its maxima lead to.
#pragma once
#include "collect.cuh"
#include "select.cuh"

// What a scan is to find, besides the best logit of every tile.
struct Wanted {
  bool sums, raw_sums, groups;
};

// Four neighbouring lanes share four groups, a pack of each. This one looks after one of them.
DEVICE int group_of_lane() { return lane_id() % 4 * 8 + lane_id() / 4; }
template <class T>
DEVICE T of_pack(T of_group, int p) {
  return warp_broadcast(of_group, lane_id() & ~3 | p);
}

// A lane's part of a tile.
struct Fetched {
  Stored packs[4];
  GroupEdits edits;  // of the lane's group
};

// A warp's LATER tiles pass L1 by, as all do with many rows in flight. A float32 pack takes two
// loads, of which the second needs L1.
template <bool LATER = false>
DEVICE Fetched fetch_own_tile(const Row& row, const Summaries& s, int tile) {
  constexpr bool STREAMED = (RESIDENT > 1 || LATER) && ITEM_BYTES == 2;
  Fetched fetched;
  if (tile < s.own_end) {
#pragma unroll
    for (int p = 0; p < 4; p++) fetched.packs[p] = row.fetch_pack<STREAMED>(InTile{tile}(p));
    fetched.edits.banned = row.banned_at(tile * TILE + group_of_lane() * GROUP);
  }
  return fetched;
}

// A scan follows the tree of patches for every tile, so it reads a copy in shared memory if that
// fits. The copy lasts until candidates are listed. The last warp is left free for the settings,
// and a barrier must follow.
DEVICE Row with_patches_nearby(Row row) {
#if EDITED
  if (!row.patches || !row.address) return row;
  u32 bytes = warp_broadcast(load<u32>(row.patches), 0);
  if (bytes > sizeof(Workspace::candidates)) return row;
  uint4* copy = (uint4*)workspace().candidates;
#pragma unroll 4
  for (int i = threadIdx.x; 16 * i < bytes && threadIdx.x < THREADS - WARP; i += THREADS - WARP)
    copy[i] = load<uint4>(row.patches + 16 * i);
  row.patches = i64(copy);
#endif
  return row;
}

// Shows `work` each of a warp's tiles, of which `next` is the first. Where registers allow, a tile
// is fetched before the one ahead of it is worked on.
template <bool EARLY, class Work>
DEVICE void for_own_tiles(const Row& row, const Summaries& s, Fetched next, Work work) {
  FOR_EACH_OWN_TILE (tile, s) {
    Fetched fetched = next;
    if (EARLY) next = fetch_own_tile<true>(row, s, tile + warp_count());
    fetched.edits.patched = row.patched_at(tile * TILE + group_of_lane() * GROUP);
    work(tile, fetched);
    if (!EARLY) next = fetch_own_tile<true>(row, s, tile + warp_count());
  }
}
constexpr bool FETCHES_EARLY = RESIDENT == 1 || (ITEM_BYTES == 2 && !FROM_PROBS);

// The best logit of the lane's group. Patched logits are banned with the others, and counted apart.
DEVICE float edit_and_find_best(const Row& row, Fetched& tile) {
  constexpr int AT_ONCE = RESIDENT == 1 ? 4 : 1;
  const GroupEdits& edits = tile.edits;
  if (EDITED && warp_ballot(edits.hidden())) {
#pragma unroll
    for (int p = 0; p < 4; p++)
      tile.packs[p].ban(of_pack(edits.hidden(), p) >> lane_id() % 4 * PACK);
  }
  auto trade = [](float a, float b, int bit) {
    bool upper = lane_id() & bit;
    return max_or_nan(upper ? b : a, __shfl_xor_sync(ALL_LANES, upper ? a : b, bit, WARP));
  };
  float best = trade(trade(tile.packs[0].max(), tile.packs[1].max(), 1),
                     trade(tile.packs[2].max(), tile.packs[3].max(), 1), 2);
#pragma unroll 1
  for (u32 left = EDITED ? edits.patched.children : 0, at = edits.patched.first; left;) {
    // Common tokens have neighbouring ids, so some groups are full. Their loads overlap.
    float x[AT_ONCE];
#pragma unroll
    for (int j = 0; j < AT_ONCE; j++, left &= left - 1, at += 4) {
      x[j] = left ? row.in_patches<float>(at) : masked();
      if (left & -left & edits.banned) x[j] += masked();
    }
#pragma unroll
    for (int j = 0; j < AT_ONCE; j++) best = max_or_nan(best, x[j]);
  }
  return best;
}

DEVICE void scan_tile(const Row& row, const Summaries& s, const Scale& scale, const Wanted& wanted,
                      int tile, Fetched& fetched) {
  const Stored(&packs)[4] = fetched.packs;
  if (EDITED && wanted.raw_sums) {
    u32 best = warp_max(key_of(max_or_nan(max_or_nan(packs[0].max(), packs[1].max()),
                                          max_or_nan(packs[2].max(), packs[3].max()))));
    u64 sum = best >= LOWEST_KEY ? tile_sum(packs, Scale::raw().beside(value_of(best))) : 0;
    if (lane_id() == 0) s.raw_found[tile] = {sum, best};
  }
  float of_group = edit_and_find_best(row, fetched);
  if (!LARGE) ((float*)s.group_best)[tile * WARP + group_of_lane()] = of_group;
  u32 best = warp_max(key_of(of_group));

  bool with_raw = !EDITED && wanted.raw_sums;  // an unedited row's two sums have the same gaps
  u64 sum = 0, raw_sum = 0;
  if ((wanted.sums || with_raw) && best >= LOWEST_KEY) {
#pragma unroll
    for (int p = 0; p < 4; p++) {
      GroupEdits edits = {};
      if (row.patches)
        edits = {of_pack(fetched.edits.banned, p), of_pack(fetched.edits.patched.children, p),
                 of_pack(fetched.edits.patched.first, p)};
      float gaps[PACK];
      row.unpack(gaps, packs[p], edits, lane_id() % 4 * PACK);
#pragma unroll
      for (int i = 0; i < PACK; i++) gaps[i] = Scale::gap(gaps[i], value_of(best));
      if (wanted.sums) sum += pack_sum(scale, [&](int i) { return gaps[i]; });
      if (with_raw) raw_sum += pack_sum(Scale::raw(), [&](int i) { return gaps[i]; });
    }
    if (wanted.sums) sum = warp_sum(sum);
    if (with_raw) raw_sum = warp_sum(raw_sum);
  }
  if (lane_id() == 0) s.found[tile] = {sum, best};
  if (lane_id() == 0 && with_raw) s.raw_found[tile] = {raw_sum, best};
}

// Scans this block's tiles, and sends what it found to the first block.
// `first` is the warp's first tile.
DEVICE void scan(const Row& row, const Summaries& s, const Scale& scale, const Wanted& wanted,
                 const Fetched& first) {
  auto finding = [&](const Wanted& wanted) {
    return [&, wanted](int tile, Fetched& fetched) {
      scan_tile(row, s, scale, wanted, tile, fetched);
    };
  };
  // The usual cases have loops of their own, with no branch in them.
  if (!wanted.sums && !wanted.raw_sums)
    for_own_tiles<FETCHES_EARLY>(row, s, first, finding({}));
  else if (!EDITED && !wanted.raw_sums)
    for_own_tiles<RESIDENT == 1>(row, s, first, finding({true, false}));
  else
    for_own_tiles<RESIDENT == 1>(row, s, first, finding({wanted.sums, !EDITED || wanted.raw_sums}));
  collect(s.own_start, s.own_end, s.tiles, {s.found, sizeof(Finding)},
          {s.raw_found, wanted.raw_sums ? 16 : 0},
          {s.group_best, wanted.groups && !LARGE ? 4 * WARP : 0});
}

// A barrier must follow.
DEVICE void raise_to_best(u32& key, const Summaries& s, const Finding* found) {
  if (!warp_ballot(threadIdx.x * TILES_A_THREAD < s.tiles)) return;
  u32 best = 0;
  FOR_EACH_TILE (tile, s) best = max(best, found[tile].best);
  best = warp_max(best);
  if (lane_id() == 0) atomicMax(&key, best);
}

DEVICE void take_finding(const Summaries& s, int tile, const Finding& found) {
  s.tile_mass[tile] = found.mass, s.tile_best()[tile] = found.best;
  s.tile_members()[tile] = found.members;
}

DEVICE void take_tiles_as_groups(const Summaries& s) {
  __syncthreads();
  FOR_EACH_IN_BLOCK (i, 4 * s.quads) {
    int tile = LARGE ? i : i / WARP;
    ((float*)s.group_best)[i] = tile < s.tiles ? value_of(s.tile_best()[tile]) : masked();
  }
}

// Lays out the scan's findings in the first block, and returns the row's best key.
DEVICE u32 finish_scan(const Summaries& s, bool with_groups) {
  FOR_EACH_TILE (tile, s) take_finding(s, tile, s.found[tile]);
  raise_to_best(workspace().row_best_key, s, s.found);
  if (with_groups && LARGE) take_tiles_as_groups(s);
  __syncthreads();
  return warp_max(workspace().row_best_key);  // which shows the compiler that all lanes agree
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

// A key that `wanted` of the counted maxima reach, and so at least as many tokens; or else `floor`.
DEVICE u32 floor_of_groups(const Summaries& s, const Scale& scale, u32 floor, int wanted) {
  if (wanted > 4 * s.quads) return floor;
  int level = RunningSum<u32, LEVELS>([](int i) { return workspace().level_counts[i]; })
                  .exceeds(wanted - 1)
                  .index;
  return key_under_level(scale, level, 0.01f, floor);
}

// A greedy row that needs nothing but its token: each warp finds its best rank, and one gathers.
#pragma once
#include "scan.cuh"

DEVICE u64 warp_max_rank(u64 rank) {
  u32 key = warp_max(u32(rank >> TOKEN_BITS));
  return lowest_rank(key) | warp_max(rank >> TOKEN_BITS == key ? u32(rank) & LAST_TOKEN : 0);
}

// Only the first warp of the first block gets the result.
DEVICE u64 find_best_rank(const Row& row, const Summaries& s, const Fetched& first_tile) {
  u32 best = 0, first = 0;  // this lane's best group
  for_own_tiles<FETCHES_EARLY>(row, s, first_tile, [&](int tile, Fetched& fetched) {
    u32 key = key_of(edit_and_find_best(row, fetched));
    if (key > best) best = key, first = tile * TILE + group_of_lane() * GROUP;
  });
  u64 group = warp_max_rank(lowest_rank(best) | (LAST_TOKEN - first));
  u32 ties = warp_ballot(key_of(row.logit(token_at(group) + lane_id())) == group >> TOKEN_BITS);
  constexpr int WARPS = THREADS / WARP;
  u64* of_warps = workspace().bins;
  int block = block_in_cluster();
  if (lane_id() == 0)
    of_warps[block * WARPS + warp_id()] = ties ? group - (__ffs(ties) - 1) : group;
  collect(block, block + 1, cluster_size(), {of_warps, WARPS * sizeof(u64)});
  cluster_release();

  u64 rank = 0;
#pragma unroll
  for (int j = 0, i = lane_id(); j < MAX_CLUSTER * WARPS / WARP; j++, i += WARP)
    if (i < cluster_size() * WARPS && block == 0 && warp_id() == 0) rank = max(rank, of_warps[i]);
  return warp_max_rank(rank);
}

// The blocks that share a row: a cluster, or one block on a GPU without clusters.
//
// Each block makes a pass over its own tiles, and then reads what all of them found. So all hold
// the same facts and take the same turns, with no leader to wait for. A pass goes:
//   team_reclaim(), write to own shared memory, team_publish(), read the others', team_release().
// Blocks write only their own memory, since remote writes need a fence of a thousand cycles.
#pragma once
#include "../warp.cuh"

constexpr int MAX_TEAM = 16;

// Where blocks share a multiprocessor there are rows enough, and no teams.
#if RESIDENT == 1 && (__CUDA_ARCH__ >= 900 || HAS_CLUSTERS)
DEVICE int team_size() { return __clusterSizeInBlocks(); }
DEVICE int team_place() { return __clusterRelativeBlockRank(); }
DEVICE int team_line() { return __clusterIdx().x; }
template <class T>
DEVICE const T* in_block(const T* mine, int place) {
  return (const T*)__cluster_map_shared_rank(mine, place);
}
DEVICE void team_publish() {
  __syncthreads();
  if (team_size() == 1) return;
#ifdef __CUDA_ARCH__
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
  __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
}
// A barrier must stand between the reads and this.
DEVICE void team_release() {
  if (team_size() > 1) __cluster_barrier_arrive_relaxed();
}
// Waits until nobody reads this block's memory. It must also come before the block exits.
DEVICE void team_reclaim() {
  if (team_size() > 1) __cluster_barrier_wait();
}
#else
DEVICE int team_size() { return 1; }
DEVICE int team_place() { return 0; }
DEVICE int team_line() { return blockIdx.x; }
template <class T>
DEVICE const T* in_block(const T* mine, int) {
  return mine;
}
DEVICE void team_publish() { __syncthreads(); }
DEVICE void team_release() {}
DEVICE void team_reclaim() {}
#endif

// A block's share of n things. The last blocks may have fewer, or none.
DEVICE int team_share(u32 n) { return (n + team_size() - 1) / team_size(); }

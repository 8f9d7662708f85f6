// The blocks that share a row: a cluster, or one block on a GPU without clusters.
// A block writes only its own shared memory, and others read it after a barrier. That needs no
// device-wide fence, which would cost more than a thousand cycles.
#pragma once
#include "../warp.cuh"

#if __CUDA_ARCH__ >= 900 || HAS_CLUSTERS
DEVICE int team_size() { return __clusterSizeInBlocks(); }
DEVICE int team_place() { return __clusterRelativeBlockRank(); }
template <class T> DEVICE const T* in_block(const T* mine, int place) {
  return (const T*)__cluster_map_shared_rank(mine, place);
}
DEVICE void team_arrive() {
  __syncthreads();
  if (team_size() == 1) return;
#ifdef __CUDA_ARCH__
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
  __cluster_barrier_arrive_relaxed();
}
DEVICE void team_wait() {
  if (team_size() > 1) __cluster_barrier_wait();
}
#else
DEVICE int team_size() { return 1; }
DEVICE int team_place() { return 0; }
template <class T> DEVICE const T* in_block(const T* mine, int) { return mine; }
DEVICE void team_arrive() { __syncthreads(); }
DEVICE void team_wait() {}
#endif

DEVICE void team_sync() { team_arrive(), team_wait(); }

// Teams and blocks are powers of two.
DEVICE int divide_by_power(int n, int power_of_two) { return n >> (__ffs(power_of_two) - 1); }
DEVICE int team_line() { return divide_by_power(blockIdx.x, team_size()); }

// Tiles are dealt to the blocks in turn, and then to their warps.
DEVICE int owner_of(int tile) { return tile & (team_size() - 1); }
DEVICE int first_tile() { return warp_id() * team_size() + team_place(); }
DEVICE int tile_step() { return warp_count() * team_size(); }

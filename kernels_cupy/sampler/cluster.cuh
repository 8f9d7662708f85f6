// The blocks that share a row: a thread-block cluster, or one block on a GPU without them.
//
// Each block makes a pass over its own tiles, and leaves what it found in its own shared memory,
// since a remote write needs a fence of a thousand cycles. A pass goes:
//   cluster_reclaim(), write, cluster_publish(), read the others', cluster_release().
// The cluster's barrier counts warps. One whose lanes have parted would arrive twice.
#pragma once
#include "../warp.cuh"

constexpr int MAX_CLUSTER = 16;

// Near enough to divide small integers by, and far quicker than dividing.
DEVICE float about_one_over(float x) { return __fdividef(1.f, x); }

// Where blocks share a multiprocessor there are rows enough, and no clusters.
#if RESIDENT == 1 && (__CUDA_ARCH__ >= 900 || HAS_CLUSTERS)
DEVICE int cluster_size() { return __clusterSizeInBlocks(); }
DEVICE int block_in_cluster() { return __clusterRelativeBlockRank(); }
// Reading %clusterid compiles to a whole integer division.
DEVICE int cluster_index() {
  return cluster_size() == 1 ? int(blockIdx.x)
                             : int((blockIdx.x + 0.5f) * about_one_over(cluster_size()));
}
template <class T>
DEVICE T* in_block(T* mine, int block) {
  return (T*)__cluster_map_shared_rank(mine, block);
}
DEVICE void cluster_publish() {
  __syncthreads();
  if (cluster_size() == 1) return;
#ifdef __CUDA_ARCH__
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
  __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
}
// Whatever was read from another block must have been used, and a barrier passed since. A barrier
// alone does not wait for a remote load, and the other block may exit before it arrives.
DEVICE void cluster_release() {
  if (cluster_size() > 1) __syncwarp(), __cluster_barrier_arrive_relaxed();
}
// The same, after writing to another block.
DEVICE void cluster_release_writes() {
  if (cluster_size() > 1) __syncwarp(), __cluster_barrier_arrive();
}
// Waits until nobody reads this block's memory. It must also come before the block exits.
DEVICE void cluster_reclaim() {
  if (cluster_size() > 1) __syncwarp(), __cluster_barrier_wait();
}
#else
DEVICE int cluster_size() { return 1; }
DEVICE int block_in_cluster() { return 0; }
DEVICE int cluster_index() { return blockIdx.x; }
template <class T>
DEVICE T* in_block(T* mine, int) {
  return mine;
}
DEVICE void cluster_publish() { __syncthreads(); }
DEVICE void cluster_release() {}
DEVICE void cluster_release_writes() {}
DEVICE void cluster_reclaim() {}
#endif

// A block's share of n things. The last blocks may have fewer, or none.
DEVICE int cluster_share(int n) {
  return cluster_size() == 1 ? n
                             : int((n + cluster_size() - 0.5f) * about_one_over(cluster_size()));
}

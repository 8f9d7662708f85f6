// Sums, scans and maxima over a warp or a block. A warp here is 32 lanes, and a block whole warps.
// Every thread of the warp or block must make the call.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
DEVICE int warp_count() { return blockDim.x / WARP; }

template <class T> DEVICE T warp_broadcast(T value, int lane) {
  return __shfl_sync(ALL_LANES, value, lane, WARP);
}

DEVICE u32 warp_ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

template <class T> DEVICE T warp_sum(T value) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step, WARP);
  return value;
}

template <class T> DEVICE T warp_max(T value) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) {
    T other = __shfl_xor_sync(ALL_LANES, value, step, WARP);
    value = other > value ? other : value;
  }
  return value;
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }
#endif

template <class T> DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    T lower = __shfl_up_sync(ALL_LANES, value, step, WARP);
    if (lane_id() >= step) value += lower;
  }
  return value;
}

// The sum over lower threads; `total` gets the sum over all. It is also a barrier.
template <class T> DEVICE T block_exclusive_sum(T value, T& total) {
  __shared__ T of_warp[WARP];
  T through_me = warp_inclusive_sum(value);
  if (lane_id() == WARP - 1) of_warp[warp_id()] = through_me;
  __syncthreads();
  T mine = lane_id() < warp_count() ? of_warp[lane_id()] : T(0);
  __syncthreads();
  T through_warp = warp_inclusive_sum(mine);
  total = warp_broadcast(through_warp, WARP - 1);
  return warp_broadcast(through_warp - mine, warp_id()) + through_me - value;
}

template <class T> DEVICE T block_sum(T value) {
  T total;
  block_exclusive_sum(value, total);
  return total;
}

template <class T> DEVICE T block_max(T value) {
  __shared__ T of_warp[WARP];
  value = warp_max(value);
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  if (lane_id() < warp_count()) value = of_warp[lane_id()];
  __syncthreads();
  return warp_max(value);
}

// A kernel launched with `overlap` calls this before it touches global memory.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

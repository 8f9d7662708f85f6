// Sums, scans and maxima over a warp or a block. A warp here is 32 lanes, and a block whole warps.
// Every thread of the warp or block must make the call.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#define DEVICE __device__ __forceinline__

// A kernel that fixes its block size gets shorter code.
#ifndef THREADS
#define THREADS blockDim.x
#endif

// Such loops are short, and unrolling them would only crowd the instruction cache.
#define FOR_EACH_IN_BLOCK(i, n) _Pragma("unroll 1") for (int i = threadIdx.x; i < (n); i += THREADS)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
DEVICE int warp_count() { return THREADS / WARP; }

template <class T>
DEVICE T warp_broadcast(T value, int lane) {
  return __shfl_sync(ALL_LANES, value, lane, WARP);
}

DEVICE u32 warp_ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

template <class T>
DEVICE T warp_sum(T value) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step, WARP);
  return value;
}

// The sum over each four neighbouring lanes.
template <class T>
DEVICE T quad_sum(T value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1, WARP);
  return value + __shfl_xor_sync(ALL_LANES, value, 2, WARP);
}

template <class T>
DEVICE T warp_max(T value) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) {
    T other = __shfl_xor_sync(ALL_LANES, value, step, WARP);
    value = other > value ? other : value;
  }
  return value;
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }
DEVICE u64 warp_sum(u64 value) {  // in three pieces, whose sums fit 32 bits
  constexpr u32 PIECE = (1u << 27) - 1;
  u64 low = warp_sum(u32(value) & PIECE), middle = warp_sum(u32(value >> 27) & PIECE);
  return low + (middle << 27) + (u64(warp_sum(u32(value >> 54))) << 54);
}
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }
#endif

template <class T>
DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    T lower = __shfl_up_sync(ALL_LANES, value, step, WARP);
    if (lane_id() >= step) value += lower;
  }
  return value;
}

// Lane w of every warp gets the last lane's `value` of warp w. It is also a barrier.
template <class T>
DEVICE T of_each_warp(T value, T absent) {
  __shared__ T slots[WARP];
  if (lane_id() == WARP - 1) slots[warp_id()] = value;
  __syncthreads();
  value = lane_id() < warp_count() ? slots[lane_id()] : absent;
  __syncthreads();
  return value;
}

// The sum over lower threads; `total` gets the sum over all.
template <class T>
DEVICE T block_exclusive_sum(T value, T& total) {
  T through_me = warp_inclusive_sum(value), of_warp = of_each_warp(through_me, T(0));
  total = warp_sum(of_warp);
  return warp_sum(lane_id() < warp_id() ? of_warp : T(0)) + through_me - value;
}

template <class T>
DEVICE T block_sum(T value) {
  return warp_sum(of_each_warp(warp_sum(value), T(0)));
}

template <class T>
DEVICE T block_max(T value) {
  value = warp_max(value);
  return warp_max(of_each_warp(value, value));
}

// A kernel launched with `overlap` calls this before it touches global memory. It must not load
// with `__ldg`, `.nc` or `__restrict__`: the compiler may move such a load above the wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, but the next kernel starts only afterwards. Its blocks then spread over all the
// multiprocessors, and not just over those that the previous kernel left idle.
DEVICE void wait_and_start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Enough of CUDA for g++ to run our .cu files: each CUDA thread is a fiber, and the blocks of one
// cluster run together. Fibers take turns in alternating order, which exposes missing barriers.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(n) alignas(n)
#define __shared__ static
#define HAS_CLUSTERS 1

struct Index { unsigned x, y = 0, z = 0; };
static Index threadIdx, blockIdx, blockDim, gridDim;
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) longlong2 { long long x, y; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };

namespace emulator {
struct Barrier {
  int members = 0, arrived = 0, generation = 0, votes = 0, result = 0;
  void settle() {
    if (arrived < members) return;
    result = votes, votes = arrived = 0, generation++;
  }
};
struct Warp { Barrier barrier; uint64_t slots[2][32]; };
// Where a fiber goes on. `swapcontext` would make a system call at every switch.
struct Place { void* words[5]; };
struct Fiber {
  Place place;
  unsigned thread, rank;
  Barrier* waits_at;
  int waits_for, cluster_generation;
  bool done, owes_wait;
};
constexpr size_t STACK = 64 << 10, GUARD = 256;
static std::vector<Fiber> fibers;
static std::vector<Warp> warps;
static std::vector<Barrier> blocks;
static std::vector<std::vector<uint4>> shared;
static std::vector<Place> starts;  // one on each stack, and kept from launch to launch
static Barrier cluster;
static Fiber* me;
static Place scheduler;
static std::function<void()> body;
static bool backwards, misused_cluster;

[[gnu::noipa, noreturn]] static void jump(Place& to) { __builtin_longjmp(to.words, 1); }
[[gnu::noipa]] static void swap(Place& from, Place& to) {
  if (!__builtin_setjmp(from.words)) jump(to);
}
inline void wait(Barrier& barrier, int generation) {
  if (barrier.generation != generation) return;
  me->waits_at = &barrier, me->waits_for = generation;
  swap(me->place, scheduler);
}
inline int arrive(Barrier& barrier, bool vote = false) {
  int generation = barrier.generation;
  barrier.votes += vote, barrier.arrived++;
  barrier.settle();
  return generation;
}
inline int meet(Barrier& barrier, bool vote = false) {
  wait(barrier, arrive(barrier, vote));
  return barrier.result;
}
inline Warp& my_warp() { return warps[me->rank * 32 + me->thread / 32]; }
template <class T> const uint64_t* exchange(T value) {
  Warp& warp = my_warp();
  uint64_t* slots = warp.slots[warp.barrier.generation & 1];
  slots[me->thread % 32] = 0;
  memcpy(&slots[me->thread % 32], &value, sizeof value);
  meet(warp.barrier);
  return slots;
}
template <class T> T from_lane(T value, int lane) {
  const uint64_t* slots = exchange(value);
  if (lane >= 0 && lane < 32) memcpy(&value, &slots[lane], sizeof value);
  return value;
}
inline char* dynamic_shared() { return (char*)shared[me->rank].data(); }
inline void start() {
  if (!__builtin_setjmp(starts.back().words)) jump(scheduler);
  body();
  me->done = true, misused_cluster |= me->owes_wait;
  for (Barrier* barrier : {&blocks[me->rank], &cluster}) barrier->members--, barrier->settle();
  jump(scheduler);
}
[[gnu::noipa]] static void add_stack() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = new char[STACK], context.uc_stack.ss_size = STACK;
  makecontext(&context, start, 0);
  starts.emplace_back();
  if (!__builtin_setjmp(scheduler.words)) setcontext(&context);
}

enum Status { FINE, WRONG_ARGUMENTS, DEADLOCK, SHARED_OVERRUN, MISUSED_CLUSTER };

inline Status run_cluster(unsigned first, unsigned size, size_t shared_bytes) {
  unsigned threads = blockDim.x;
  fibers.assign(size * threads, Fiber());
  warps.assign(size * 32, Warp{{32}});
  blocks.assign(size, Barrier{(int)threads});
  cluster = Barrier{int(size * threads)};
  shared.assign(size, std::vector<uint4>((shared_bytes + GUARD) / 16 + 1));
  for (auto& memory : shared) memset(memory.data(), 0xCD, memory.size() * 16);
  while (starts.size() < fibers.size()) add_stack();
  for (size_t i = 0; i < fibers.size(); i++) {
    Fiber& fiber = fibers[i];
    fiber.thread = i % threads, fiber.rank = i / threads, fiber.place = starts[i];
  }
  backwards = !backwards, misused_cluster = false;
  for (size_t left = fibers.size(); left;) {
    bool moved = false;
    // Each warp runs as far as it can before the next one starts.
    for (size_t w = 0; w < fibers.size(); w += 32)
      for (bool again = true; again;) {
        again = false;
        for (size_t i = w; i < std::min(w + 32, fibers.size()); i++) {
          me = &fibers[backwards ? fibers.size() - 1 - i : i];
          if (me->done || (me->waits_at && me->waits_at->generation == me->waits_for)) continue;
          me->waits_at = nullptr, threadIdx.x = me->thread, blockIdx.x = first + me->rank;
          swap(scheduler, me->place);
          moved = again = true, left -= me->done;
        }
      }
    if (!moved) return DEADLOCK;
  }
  for (auto& memory : shared)
    for (size_t i = 0; i < GUARD; i++)
      if (((unsigned char*)memory.data())[shared_bytes + i] != 0xCD) return SHARED_OVERRUN;
  return misused_cluster ? MISUSED_CLUSTER : FINE;
}

template <class T> T take(const char*& words) {
  alignas(T) char value[sizeof(T)];
  memcpy(value, words, sizeof value);
  words += sizeof value;
  return *(T*)value;
}

template <class... A>
int launch(void (*kernel)(A...), const long long* shape, const char* words, size_t count) {
  if ((sizeof(A) + ... + 0) != 8 * count || ((sizeof(A) % 8) || ...)) return WRONG_ARGUMENTS;
  std::tuple<A...> arguments{take<A>(words)...};
  body = [&] { std::apply(kernel, arguments); };
  gridDim.x = shape[0], blockDim.x = shape[1];
  for (unsigned first = 0; first < gridDim.x; first += shape[3])
    if (Status status = run_cluster(first, shape[3], shape[2])) return status;
  return FINE;
}

template <class To, class From> To cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}
template <class T> struct Same { typedef T type; };
}  // namespace emulator

inline int __syncthreads_count(int vote) {
  return emulator::meet(emulator::blocks[emulator::me->rank], vote);
}
inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(unsigned = ~0u) { emulator::meet(emulator::my_warp().barrier); }
inline void __threadfence() {}
inline void __threadfence_block() {}
template <class T> T __shfl_sync(unsigned, T value, int lane, int = 32) {
  return emulator::from_lane(value, lane & 31);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int = 32) {
  return emulator::from_lane(value, threadIdx.x % 32 ^ mask);
}
template <class T> T __shfl_up_sync(unsigned, T value, int step, int = 32) {
  return emulator::from_lane(value, int(threadIdx.x % 32) - step);
}
template <class T> T __shfl_down_sync(unsigned, T value, int step, int = 32) {
  return emulator::from_lane(value, threadIdx.x % 32 + step);
}
inline unsigned __ballot_sync(unsigned, int vote) {
  const uint64_t* votes = emulator::exchange(vote != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; lane++) ballot |= votes[lane] << lane;
  return ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

inline unsigned __clusterRelativeBlockRank() { return emulator::me->rank; }
inline unsigned __clusterSizeInBlocks() { return emulator::blocks.size(); }
inline void __cluster_barrier_arrive() {
  emulator::misused_cluster |= std::exchange(emulator::me->owes_wait, true);
  emulator::me->cluster_generation = emulator::arrive(emulator::cluster);
}
inline void __cluster_barrier_arrive_relaxed() { __cluster_barrier_arrive(); }
inline void __cluster_barrier_wait() {
  emulator::misused_cluster |= !std::exchange(emulator::me->owes_wait, false);
  emulator::wait(emulator::cluster, emulator::me->cluster_generation);
}
inline void* __cluster_map_shared_rank(const void* local, unsigned rank) {
  emulator::misused_cluster |= rank >= emulator::blocks.size() || !emulator::blocks[rank].members;
  return (char*)emulator::shared[rank].data() + ((const char*)local - emulator::dynamic_shared());
}

#define ATOMIC(name, result) \
  template <class T> T name(T* at, typename emulator::Same<T>::type value) { \
    T old = *at; \
    *at = result; \
    return old; \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicMax, std::max(old, value))
ATOMIC(atomicMin, std::min(old, value))
ATOMIC(atomicExch, value)
template <class T, class U, class V> T atomicCAS(T* at, U expected, V value) {
  T old = *at;
  if (old == T(expected)) *at = value;
  return old;
}

template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a ? b : a; }
inline void* __cvta_global_to_generic(size_t address) { return (void*)address; }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __popcll(unsigned long long value) { return __builtin_popcountll(value); }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __clzll(unsigned long long value) { return value ? __builtin_clzll(value) : 64; }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline float __uint_as_float(unsigned bits) { return emulator::cast<float>(bits); }
inline float __int_as_float(int bits) { return emulator::cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::cast<unsigned>(value); }
inline int __float_as_int(float value) { return emulator::cast<int>(value); }
inline double __longlong_as_double(long long bits) { return emulator::cast<double>(bits); }
inline long long __double_as_longlong(double value) { return emulator::cast<long long>(value); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
using std::isfinite;
using std::isnan;

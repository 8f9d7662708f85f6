// The list of the tokens from a floor up.
#pragma once

#include "scan.cuh"

constexpr int TOO_MANY = MAX_CANDIDATES + 1;

// Shifts in a bit that is set if x is under `floor`. The difference must not be NaN.
// This is quicker than comparing, since a GPU subtracts floats at twice the rate.
DEVICE u32 push_if_under(u32 bits, float x, float floor) {
  return bits << 1 | __float_as_uint(x - floor) >> 31;
}

// A bit for each logit of N packs that is at least `floor`.
template <int N>
DEVICE u32 reaching(const float (&x)[N][PACK], float floor) {
  u32 under = ~0u;
#pragma unroll
  for (int i = N * PACK - 1; i >= 0; i--)
    under = push_if_under(under, x[i / PACK][i % PACK], floor);
  return ~under;
}

// Lists `token_of(bit)` for each bit of `members`, and shows `seen` their logits. False if there
// was no room.
template <class TokenOf, class Seen>
DEVICE bool add_candidates(const Row& row, u32 members, TokenOf token_of, Seen seen) {
  if (!members) return true;
  Workspace& w = workspace();
  u32 slot = atomicAdd(&w.census.members, __popc(members));
  if (slot + __popc(members) > MAX_CANDIDATES) return false;
#pragma unroll 1
  while (members) {
    u32 bit = 31 - __clz(members), token = token_of(bit);
    float x = row.logit(token);
    w.candidates[slot++] = rank_of(x, token), seen(x);
    members ^= 1u << bit;
  }
  return true;
}
DEVICE void add_candidates(const Row& row, u32 members, int start) {
  add_candidates(row, members, [&](int bit) { return start + bit; }, [](float) {});
}

// Where the i-th run of SIZE tokens starts, in the `live` groups laid end to end.
template <int SIZE>
DEVICE int start_in_live_groups(u32 i, int live) {
  constexpr u32 RUNS = GROUP_SIZE / SIZE;
  return i < live * RUNS ? workspace().live_groups[i / RUNS] * GROUP_SIZE + i % RUNS * SIZE
                         : MAX_VOCAB;
}

// Byte p of lane q becomes byte q of lane p, among four neighbouring lanes.
DEVICE u32 transpose_bytes(u32 word) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit++) {
    u32 other = __shfl_xor_sync(ALL_LANES, word, bit, WARP), low = bit == 1 ? 0xff00ff : 0xffff;
    word = lane_id() & bit ? word & ~low | other >> 8 * bit & low
                           : word & low | other << 8 * bit & ~low;
  }
  return word;
}

// Four lanes read four groups together, a pack of each. Then each lists one group, since most
// groups have one member and a warp takes as long as its busiest lane.
DEVICE void list_from_many_groups(const Row& row, int live, float floor) {
#pragma unroll 1
  for (int first = warp_broadcast(warp_id(), 0) * WARP; first < live * (GROUP_SIZE / GROUP);
       first += THREADS) {
    int start = start_in_live_groups<GROUP>(first + lane_id(), live), starts[4];
#pragma unroll
    for (int p = 0; p < 4; p++) starts[p] = of_pack(start, p) + lane_id() % 4 * PACK;
    Packs x;
    row.read(x, [&](int p) { return starts[p]; });
    add_candidates(row, transpose_bytes(reaching(x, floor)), start);
  }
}

// Lists the groups whose best is at least `floor`. A thread notes up to 32 and then adds them.
DEVICE void find_live_groups(const Summaries& s, float floor) {
  Workspace& w = workspace();
#pragma unroll 1
  for (int i = threadIdx.x; i < s.quads;) {
    u32 under = ~0u;
    int end = min(i + 8 * THREADS, s.quads);
#pragma unroll 1
    for (; i < end; i += THREADS) {
      float4 best = s.group_best[i];
      under = push_if_under(push_if_under(under, best.w, floor), best.z, floor);
      under = push_if_under(push_if_under(under, best.y, floor), best.x, floor);
    }
    u32 live = ~under, slot = live ? atomicAdd(&w.live_count, __popc(live)) : 0;
    if (slot + __popc(live) > MAX_LIVE_GROUPS) return;
#pragma unroll 1
    while (live) {
      u32 bit = 31 - __clz(live);
      w.live_groups[slot++] = 4 * (i - THREADS - bit / 4 * THREADS) + bit % 4;
      live ^= 1u << bit;
    }
  }
}

// Lists every token from `floor` up, reading only the groups that hold one. The census must be
// clear.
DEVICE int list_candidates(const Row& row, const Summaries& s, u32 floor) {
  Workspace& w = workspace();
  float least = threshold(floor);
  find_live_groups(s, least);
  __syncthreads();
  int live = w.live_count, packs = live * (GROUP_SIZE / PACK);
  if (live > MAX_LIVE_GROUPS) {
    if (threadIdx.x == 0) w.census.members = TOO_MANY;
  } else if (packs > THREADS) {
    list_from_many_groups(row, live, least);
  } else if (threadIdx.x < packs) {
    int start = start_in_live_groups<PACK>(threadIdx.x, live);
    float x[1][PACK];
    row.read(x, [&](int) { return start; });
    add_candidates(row, reaching(x, least), start);
  }
  __syncthreads();
  return min(w.census.members, u32(TOO_MANY));
}

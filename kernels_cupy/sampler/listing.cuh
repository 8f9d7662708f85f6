// The list of the tokens from a floor up.
#pragma once

#include "scan.cuh"

constexpr int TOO_MANY = MAX_CANDIDATES + 1;

// Lists the tokens whose bits are set in `members`, out of the packs at `start(p)`, and shows
// `seen` their logits. False if there was no room.
template <class Start, class Seen>
DEVICE bool add_candidates(const Row& row, u32 members, Start start, Seen seen) {
  if (!members) return true;
  Workspace& w = workspace();
  u32 slot = atomicAdd(&w.census.members, __popc(members));
  if (slot + __popc(members) > MAX_CANDIDATES) return false;
#pragma unroll 1
  for (; members; members &= members - 1) {
    u32 bit = __ffs(members) - 1, token = start(bit / PACK) + bit % PACK;
    float x = row.logit(token);
    w.candidates[slot++] = rank_of(x, token), seen(x);
  }
  return true;
}

// Reads the live groups again, N packs a thread at a time. Neighbouring lanes share a group.
template <int N>
DEVICE void list_from_groups(const Row& row, const Summaries& s, int live, float floor) {
  constexpr u32 PER_GROUP = GROUP_SIZE / PACK;
  int packs = live * PER_GROUP;
#pragma unroll 1
  for (int first = threadIdx.x; first < packs; first += N * THREADS) {
    auto start = [&](int p) {
      int i = first + p * THREADS, group = workspace().live_groups[min(i, packs - 1) / PER_GROUP];
      return i < packs ? group * GROUP_SIZE + i % PER_GROUP * PACK : MAX_VOCAB;
    };
    float x[N][PACK];
    row.read(x, start);
    u32 members = 0;
#pragma unroll
    for (int j = 0; j < N * PACK; j++)
      if (x[j / PACK][j % PACK] >= floor) members |= 1u << j;
    add_candidates(row, members, start, [](float) {});
  }
}

// Lists every token from `floor` up, reading only the groups that hold one. The census must be
// clear.
DEVICE int list_candidates(const Row& row, const Summaries& s, u32 floor) {
  Workspace& w = workspace();
  float least = threshold(floor);
  FOR_EACH_IN_BLOCK (i, s.quads) {
    float4 best = s.group_best[i];
    u32 live = (best.x >= least) | (best.y >= least) << 1 | (best.z >= least) << 2 |
               (best.w >= least) << 3;
    if (!live) continue;
    u32 slot = atomicAdd(&w.live_count, __popc(live));
#pragma unroll
    for (int j = 0; j < 4; j++)
      if (live >> j & 1) {
        if (slot < MAX_LIVE_GROUPS) w.live_groups[slot] = 4 * i + j;
        slot++;
      }
  }
  __syncthreads();
  int live = w.live_count;
  if (live <= THREADS / 4)
    list_from_groups<1>(row, s, live, least);
  else if (live <= MAX_LIVE_GROUPS)
    list_from_groups<4>(row, s, live, least);
  else if (threadIdx.x == 0)
    w.census.members = TOO_MANY;
  __syncthreads();
  return min(w.census.members, u32(TOO_MANY));
}

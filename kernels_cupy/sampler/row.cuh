// Reading one row of logits. DTYPE is their type, and EDITED says that patches apply.
#pragma once
#include "call.cuh"

constexpr int FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2;
constexpr int ITEM_BYTES = DTYPE == FLOAT32 ? 4 : 2;
constexpr u32 MASKED_WORD = FROM_PROBS ? 0 : DTYPE == FLOAT32 ? 0xff800000u : DTYPE == FLOAT16 ? 0xfc00fc00u : 0xff80ff80u;

// A lane reads four packs at a time: a whole group, or its share of its warp's tile.
constexpr int PACK = 8, GROUP = 4 * PACK, TILE = WARP * GROUP;
typedef float Packs[4][PACK];

DEVICE int tiles_in(int vocab) { return (vocab + TILE - 1) / TILE; }

struct Row {
  i64 address, item_stride;  // no address: the index was out of range
  int vocab;
#if EDITED
  const Span* spans;
  const Patch* patches;
  i64 allowed, allowed_stride;
#endif

  DEVICE static Row open(const Logits& logits, const Patches& edits, int line) {
    i64 source = logits.indices.format ? logits.indices.integer_at(line) : line;
    Row row = {u64(source) < u64(logits.rows) ? logits.address + source * logits.row_stride : 0,
               logits.item_stride, int(logits.vocab)};
#if EDITED
    row.spans = edits.spans + i64(line) * ((row.vocab + SPAN - 1) / SPAN);
    row.patches = edits.patches + line * edits.capacity;
    const Column& allowed = edits.allowed.first;
    row.allowed = edits.allowed.width ? allowed.word + line * (allowed.format >> 8) : 0;
    row.allowed_stride = edits.allowed.item_stride;
#endif
    return row;
  }

  DEVICE static float widen(u32 word, int half) {
    if (DTYPE == FLOAT32) return __uint_as_float(word);
    if (DTYPE == FLOAT16) return from_float16(half ? word >> 16 : word);
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  }

  DEVICE u32 fetch(int token) const {
    i64 at = address + min(token, vocab - 1) * item_stride;
    u32 word = DTYPE == FLOAT32 ? __ldg((const u32*)at) : __ldg((const unsigned short*)at);
    return token < vocab ? word : MASKED_WORD;
  }

  // Turns N stored values, from token `first` on, into the logits that are sampled.
  template <int N> DEVICE void finish(float (&x)[N], int first) const {
#pragma unroll
    for (int i = 0; i < N && FROM_PROBS; i++)
      x[i] = flush(x[i]) == 0 ? masked() : x[i] > 0 ? x[i] : not_a_number();
#if EDITED
    if (first >= vocab) return;
    Span span = spans[first / SPAN];
    if (span.first < 0) x[0] = not_a_number();
    int at = max(span.first, 0);
    for (int end = span.end; at < end;) {
      int middle = (at + end) / 2;
      if (patches[middle].token < first) at = middle + 1; else end = middle;
    }
    for (; at < span.end && patches[at].token < first + N; at++) {
      Patch patch = patches[at];
#pragma unroll
      for (int i = 0; i < N; i++) x[i] = patch.token == first + i ? patch.value : x[i];
    }
    u32 bits = allowed ? __ldg((const u32*)(allowed + first / 32 * allowed_stride)) >> first % 32 : ~0u;
#pragma unroll
    for (int i = 0; i < N; i++)
      if (!(bits >> i & 1)) x[i] += masked();
#endif
  }

  DEVICE float logit(int token) const {
    float x[1] = {widen(fetch(token), 0)};
    finish(x, token);
    return x[0];
  }

  // N packs, from token `first` on and `step` tokens apart. All their loads go out together.
  template <int N> DEVICE void load(float (&x)[N][PACK], int first, int step) const {
    bool whole_packs = vocab % PACK == 0 || first + (N - 1) * step + PACK <= vocab;
    if (item_stride == ITEM_BYTES && address % 16 == 0 && whole_packs) {
      constexpr int VECTORS = ITEM_BYTES / 2, PER_WORD = 4 / ITEM_BYTES;
      uint4 raw[N][VECTORS];
#pragma unroll
      for (int p = 0; p < N; p++)
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
          raw[p][v] = {MASKED_WORD, MASKED_WORD, MASKED_WORD, MASKED_WORD};
          const uint4* at = (const uint4*)(address + i64(first) * ITEM_BYTES) + p * step / PACK * VECTORS;
          if (first + p * step < vocab) raw[p][v] = __ldg(at + v);
        }
#pragma unroll
      for (int p = 0; p < N; p++)
#pragma unroll
        for (int i = 0; i < PACK; i++) x[p][i] = widen(((const u32*)raw[p])[i / PER_WORD], i % PER_WORD);
    } else {
#pragma unroll
      for (int i = 0; i < N * PACK; i++) x[i / PACK][i % PACK] = widen(fetch(first + i / PACK * step + i % PACK), 0);
    }
#pragma unroll
    for (int p = 0; p < N; p++) finish(x[p], first + p * step);
  }

  DEVICE static int lane_start(int tile) { return tile * TILE + lane_id() * PACK; }
  static constexpr int LANE_STEP = WARP * PACK;
  DEVICE void load_tile(Packs& x, int tile) const { load(x, lane_start(tile), LANE_STEP); }

  // Starts a tile on its way from memory.
  DEVICE void prefetch(int tile) const {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0 && (tile + 1) * TILE <= vocab && address % 16 == 0 && item_stride == ITEM_BYTES)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + tile * TILE * ITEM_BYTES), "n"(TILE * ITEM_BYTES));
#endif
  }
};

DEVICE float pack_max(const float (&x)[PACK]) {
  return max_or_nan(max_or_nan(max_or_nan(x[0], x[1]), max_or_nan(x[2], x[3])),
                    max_or_nan(max_or_nan(x[4], x[5]), max_or_nan(x[6], x[7])));
}

// The sum of a tile's weights beside its own best, which `scale` holds.
DEVICE u64 tile_sum(const Packs& x, const Scale& scale) {
  u64 sum = 0;
#pragma unroll
  for (int p = 0; p < 4; p++) {
    float of_pack = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++) of_pack = scale.add(of_pack, x[p][i]);
    sum += u64(of_pack);
  }
  return warp_sum(sum);
}

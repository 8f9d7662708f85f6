// Reading one row of logits. DTYPE is their type, EDITED says that patches apply, and
// ALIGNED that every row is a run of whole packs from a multiple of 16 bytes.
#pragma once
#include "call.cuh"

constexpr int FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2;
constexpr int ITEM_BYTES = DTYPE == FLOAT32 ? 4 : 2;
constexpr u32 MASKED_WORD = FROM_PROBS         ? 0
                            : DTYPE == FLOAT32 ? 0xff800000u
                            : DTYPE == FLOAT16 ? 0xfc00fc00u
                                               : 0xff80ff80u;

// A warp reads a tile at a time, four packs in each lane.
constexpr int PACK = 8, GROUP = 4 * PACK, TILE = WARP * GROUP;
typedef float Packs[4][PACK];

// N packs as they lie in memory.
constexpr int PACK_WORDS = PACK * ITEM_BYTES / 4, PER_WORD = 4 / ITEM_BYTES;
template <int N>
struct __align__(16) Stored {
  u32 words[N][PACK_WORDS];
};

// Where a lane's packs of a tile start.
struct InTile {
  int tile;
  DEVICE int operator()(int p) const { return tile * TILE + (p * WARP + lane_id()) * PACK; }
};

DEVICE int tiles_in(int vocab) { return (vocab + TILE - 1) / TILE; }

// A STREAMED load passes L1 by. With many rows in flight they would only push out what is reused.
template <bool STREAMED>
DEVICE uint4 load_16_bytes(const uint4* at) {
#if __CUDA_ARCH__ >= 700
  if (STREAMED) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at));
    return v;
  }
#endif
  return __ldg(at);
}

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
    i64 at = address + min(token, vocab - 1) * (ALIGNED ? ITEM_BYTES : item_stride);
    u32 word = DTYPE == FLOAT32 ? __ldg((const u32*)at) : __ldg((const unsigned short*)at);
    return token < vocab ? word : MASKED_WORD;
  }

  // Turns N stored values, from token `first` on, into the logits that are sampled.
  template <int N>
  DEVICE void finish(float (&x)[N], int first) const {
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
      if (patches[middle].token < first)
        at = middle + 1;
      else
        end = middle;
    }
    for (; at < span.end && patches[at].token < first + N; at++) {
      Patch patch = patches[at];
#pragma unroll
      for (int i = 0; i < N; i++) x[i] = patch.token == first + i ? patch.value : x[i];
    }
    u32 bits =
        allowed ? __ldg((const u32*)(allowed + first / 32 * allowed_stride)) >> first % 32 : ~0u;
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

  // N packs, of which pack p starts at token `start(p)`. All their loads go out together.
  template <int N, bool STREAMED = false, class Start>
  DEVICE Stored<N> fetch_packs(Start start) const {
    Stored<N> stored;
    if (ALIGNED) {
#pragma unroll
      for (int p = 0; p < N; p++)
#pragma unroll
        for (int v = 0; v < PACK_WORDS / 4; v++) {
          uint4 four = {MASKED_WORD, MASKED_WORD, MASKED_WORD, MASKED_WORD};
          if (start(p) < vocab)
            four =
                load_16_bytes<STREAMED>((const uint4*)(address + i64(start(p)) * ITEM_BYTES) + v);
          ((uint4*)stored.words[p])[v] = four;
        }
    } else {
#pragma unroll
      for (int p = 0; p < N; p++)
#pragma unroll
        for (int i = 0; i < PACK_WORDS; i++) {
          int token = start(p) + i * PER_WORD;
          stored.words[p][i] =
              PER_WORD == 1 ? fetch(token) : (fetch(token) & 0xffff) | fetch(token + 1) << 16;
        }
    }
    return stored;
  }

  template <int N, class Start>
  DEVICE void unpack(float (&x)[N][PACK], const Stored<N>& stored, Start start) const {
#pragma unroll
    for (int p = 0; p < N; p++) {
#pragma unroll
      for (int i = 0; i < PACK; i++) x[p][i] = widen(stored.words[p][i / PER_WORD], i % PER_WORD);
      finish(x[p], start(p));
    }
  }

  template <int N, class Start>
  DEVICE void load(float (&x)[N][PACK], Start start) const {
    unpack(x, fetch_packs<N>(start), start);
  }
};

// The best of a pack. Unedited 16-bit logits are compared two at a time, as they are stored.
DEVICE float pack_max(const u32 (&words)[PACK_WORDS], const float (&x)[PACK]) {
#if __CUDA_ARCH__ >= 800 && !EDITED && !FROM_PROBS
  if (DTYPE != FLOAT32) {
    auto pair_max = [](u32 a, u32 b) {
      if (DTYPE == FLOAT16)
        asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      else
        asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      return a;
    };
    u32 pair = pair_max(pair_max(words[0], words[1]), pair_max(words[2], words[3]));
    return max_or_nan(Row::widen(pair, 0), Row::widen(pair, 1));
  }
#endif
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

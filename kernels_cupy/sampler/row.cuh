// Reading one row of logits. DTYPE is their type, EDITED says that patches or a bitmask apply, and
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

DEVICE float as_logit(float x) {
  return !FROM_PROBS ? x : flush(x) == 0 ? masked() : x > 0 ? x : not_a_number();
}

template <class Pack>
DEVICE float pack_max(const Pack& x) {
  return max_or_nan(max_or_nan(max_or_nan(x[0], x[1]), max_or_nan(x[2], x[3])),
                    max_or_nan(max_or_nan(x[4], x[5]), max_or_nan(x[6], x[7])));
}

// A pack as it lies in memory.
constexpr int PACK_WORDS = PACK * ITEM_BYTES / 4, PER_WORD = 4 / ITEM_BYTES;
struct __align__(16) Stored {
  u32 words[PACK_WORDS];

  DEVICE static float widen(u32 word, int half) {
    if (DTYPE == FLOAT32) return __uint_as_float(word);
    if (DTYPE == FLOAT16) return from_float16(half ? word >> 16 : word);
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  }
  DEVICE float operator[](int i) const {
    return as_logit(widen(words[i / PER_WORD], i % PER_WORD));
  }

  // 16-bit logits are compared and banned two at a time, as they are stored.
  DEVICE float max() const {
#if __CUDA_ARCH__ >= 800 && !FROM_PROBS
    if (DTYPE != FLOAT32) {
      auto pair_max = [](u32 a, u32 b) {
        if (DTYPE == FLOAT16)
          asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else
          asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
      };
      u32 pair = pair_max(pair_max(words[0], words[1]), pair_max(words[2], words[3]));
      return max_or_nan(widen(pair, 0), widen(pair, 1));
    }
#endif
    return pack_max(*this);
  }

  // Adds -inf to the logits whose bits are set, of the lowest 8.
  DEVICE void ban(u32 bits) {
    u32 spread = (bits & 0xff) * 0x8001;  // each odd bit lies 16 above the even one before it
#pragma unroll
    for (int j = 0; j < PACK_WORDS; j++) {
      if (DTYPE == FLOAT32) {
        if (bits >> j & 1) words[j] = __float_as_uint(widen(words[j], 0) + masked());
      } else {
        words[j] = add_pair(words[j], (spread & 0x10001 << 2 * j) * (MASKED_WORD >> 16 >> 2 * j));
      }
    }
  }
  // Each half of `bans` is 0 or -inf.
  DEVICE static u32 add_pair(u32 pair, u32 bans) {
#if __CUDA_ARCH__ >= 800
    if (DTYPE == FLOAT16)
      asm("add.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(bans));
    else
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3f803f80), "r"(bans));
#else
    for (int half = 0; half < 2; half++) {
      u32 nan = 0xffffu << 16 * half;
      if (bans & nan) pair = pair & ~nan | (widen(pair, half) < -masked() ? bans & nan : nan);
    }
#endif
    return pair;
  }
};

// The edits of a group. A pack's are a byte of each word, from bit `start % GROUP` on.
struct GroupEdits {
  u32 banned;
  Node patched;

  DEVICE u32 hidden() const { return banned | patched.children; }
};

// Where a lane's packs of a tile start.
struct InTile {
  int tile;
  DEVICE int operator()(int p) const { return tile * TILE + (p * WARP + lane_id()) * PACK; }
};

DEVICE int tiles_in(int vocab) { return (vocab + TILE - 1) / TILE; }

// A STREAMED load passes L1 by. It would only push out what is reused.
template <bool STREAMED>
DEVICE uint4 load_16_bytes(i64 address) {
#if __CUDA_ARCH__ >= 700
  if (STREAMED) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
  }
#endif
  return load<uint4>(address);
}

struct Row {
  i64 address, item_stride;  // no address: there is nothing to read
  int vocab;
#if EDITED
  i64 patches, allowed, allowed_stride;  // either address may be 0
#else
  static constexpr i64 patches = 0, allowed = 0, allowed_stride = 0;
#endif

  DEVICE static Row open(const Logits& logits, const Patches& edits, const Output& at) {
    Row row = {logits.address_of(at), logits.item_stride, int(logits.vocab)};
#if EDITED
    row.patches = edits.address + at.index * edits.stride;
    row.allowed =
        edits.allowed.first.address_of(at.request) + at.place * edits.allowed_place_stride;
    row.allowed_stride = edits.allowed.item_stride;
#endif
    return row;
  }

  DEVICE u32 fetch(int token) const {
    i64 at = address + min(token, vocab - 1) * (ALIGNED ? ITEM_BYTES : item_stride);
    u32 word = DTYPE == FLOAT32 ? load<u32>(at) : load<unsigned short>(at);
    return token < vocab ? word : MASKED_WORD;
  }
  template <bool STREAMED = false>
  DEVICE Stored fetch_pack(int start) const {
    Stored stored;
    if (ALIGNED) {
#pragma unroll
      for (int v = 0; v < PACK_WORDS / 4; v++) {
        uint4 four = {MASKED_WORD, MASKED_WORD, MASKED_WORD, MASKED_WORD};
        if (start < vocab)
          four = load_16_bytes<STREAMED>(address + i64(start) * ITEM_BYTES + 16 * v);
        ((uint4*)stored.words)[v] = four;
      }
    } else {
#pragma unroll
      for (int i = 0, token = start; i < PACK_WORDS; i++, token += PER_WORD)
        stored.words[i] =
            PER_WORD == 1 ? fetch(token) : (fetch(token) & 0xffff) | fetch(token + 1) << 16;
    }
    return stored;
  }

  // Patches may be in shared memory or in global.
  template <class T>
  DEVICE T in_patches(u32 offset) const {
    return *(const T*)(patches + offset);
  }
  // Of the group that holds `token`.
  DEVICE u32 banned_at(u32 token) const {
    return allowed && token < vocab ? ~load<u32>(allowed + token / GROUP * allowed_stride) : 0;
  }
  DEVICE Node patched_at(u32 token) const {
    if (!patches || token >= vocab) return {};
    Node tile = in_patches<Node>(TILE_NODES_AT + token / TILE * sizeof(Node));
    int group = token / GROUP % WARP;
    return tile.has(group) ? in_patches<Node>(tile.offset_of(group, sizeof(Node))) : Node{};
  }
  DEVICE GroupEdits edits_at(u32 token) const { return {banned_at(token), patched_at(token)}; }

  // The logits of the pack at `start`, which already has its bans.
  DEVICE void unpack(float (&x)[PACK], const Stored& stored, const GroupEdits& edits,
                     u32 start) const {
#pragma unroll
    for (int i = 0; i < PACK; i++) x[i] = stored[i];
    u32 patched = edits.patched.children >> start % GROUP,
        shown = patched & ~(edits.banned >> start % GROUP) & 0xff;
    if (!shown) return;
    u32 at = edits.patched.offset_of(start % GROUP, 4);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
      if (shown >> i & 1) x[i] = in_patches<float>(at);
      if (patched >> i & 1) at += 4;
    }
  }

  DEVICE float raw_logit(int token) const { return as_logit(Stored::widen(fetch(token), 0)); }
  DEVICE float logit(u32 token) const {
    float x = raw_logit(token);
    GroupEdits edits = edits_at(token);
    if (edits.patched.has(token % GROUP))
      x = in_patches<float>(edits.patched.offset_of(token % GROUP, 4));
    return edits.banned >> token % GROUP & 1 ? x + masked() : x;
  }

  // N packs of a sound row. Pack p starts at token `start(p)`. All their loads go out together.
  template <int N, class Start>
  DEVICE void read(float (&x)[N][PACK], Start start) const {
    Stored stored[N];
    GroupEdits edits[N];
#pragma unroll
    for (int p = 0; p < N; p++) stored[p] = fetch_pack(start(p));
#pragma unroll
    for (int p = 0; p < N; p++) edits[p] = edits_at(start(p));
#pragma unroll
    for (int p = 0; p < N; p++) {
      if (EDITED) stored[p].ban(edits[p].banned >> u32(start(p)) % GROUP);
      unpack(x[p], stored[p], edits[p], start(p));
    }
  }
};

// A pack's share of its tile's sum, from each logit's gap to the tile's best.
template <class Gap>
DEVICE u64 pack_sum(const Scale& scale, Gap gap) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < PACK; i++) sum = scale.add(sum, gap(i));
  return u64(sum);
}

// The sum of a tile's weights beside its own best, which `scale` holds.
template <class Pack>
DEVICE u64 tile_sum(const Pack (&x)[4], const Scale& scale) {
  u64 sum = 0;
#pragma unroll
  for (int p = 0; p < 4; p++)
    sum += pack_sum(scale, [&](int i) { return Scale::gap(x[p][i], scale.best); });
  return warp_sum(sum);
}

DEVICE float logprob_of(const Row& row, int token, const Kept& kept, bool raw, float temperature) {
  float x = raw ? row.raw_logit(token) : row.logit(token);
  return logprob(x, value_of(raw ? kept.raw_best_key : kept.best_key), raw ? 1.f : temperature,
                 raw ? kept.raw_total : kept.total);
}

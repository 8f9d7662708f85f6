// The arithmetic of docs/arithmetic.md: ranks, weights, the logarithm and Philox.
// FROM_PROBS says that rows hold probabilities.
#pragma once
#include "../warp.cuh"

constexpr u64 ONE = 1ull << 41;  // the integer weight of a row's best token
constexpr float SMALLEST_NORMAL = 0x1p-126f, LOG2_E = 1.4426950408889634f;

DEVICE float masked() { return __uint_as_float(0xff800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }
DEVICE float flush(float x) { return fabsf(x) < SMALLEST_NORMAL ? 0.f : x; }

DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a != a || b != b ? not_a_number() : fmaxf(a, b);
#endif
}

// A key is an integer in the order of the logits. A rank is a key with the token under it, so
// that a higher rank is a better token and no two are equal.
constexpr u32 LOWEST_KEY = 0x00800000u, ZERO_KEY = 0x80000000u, HIGHEST_KEY = 0xff7fffffu;
constexpr int TOKEN_BITS = 21;
constexpr int MAX_VOCAB = 1 << TOKEN_BITS;
constexpr u32 LAST_TOKEN = MAX_VOCAB - 1;

DEVICE u32 key_of(float x) {
  int bits = __float_as_int(flush(x));
  return bits ^ (bits >> 31 | ZERO_KEY);
}
DEVICE float value_of(u32 key) { return __uint_as_float(key >= ZERO_KEY ? key ^ ZERO_KEY : ~key); }
DEVICE bool is_finite_key(u32 key) { return key >= LOWEST_KEY && key <= HIGHEST_KEY; }
DEVICE u64 lowest_rank(u32 key) { return u64(key) << TOKEN_BITS; }
DEVICE u64 rank_of(float x, int token) { return lowest_rank(key_of(x)) | (LAST_TOKEN - token); }
DEVICE int token_at(u64 rank) { return LAST_TOKEN - (rank & LAST_TOKEN); }
DEVICE float value_at(u64 rank) { return value_of(rank >> TOKEN_BITS); }

// The float t for which `x >= t` says `key_of(x) >= key`, though subnormals have the key of zero.
DEVICE float threshold(u32 key) {
  if (key - (ZERO_KEY - 0x800000u) > 0xffffffu) return value_of(key);
  return key > ZERO_KEY ? SMALLEST_NORMAL : __uint_as_float(0x807fffffu);
}

DEVICE double exact_log(double v) {
  i64 bits = __double_as_longlong(v);
  int e = int(bits >> 52) - 1023;
  double g = __longlong_as_double((bits & ((1ll << 52) - 1)) | (1023ll << 52));
  if (g > 1.4142135623730951) g *= 0.5, e++;
  double z = (g - 1) / (g + 1), h = 1.0 / 15;
#pragma unroll
  for (int n = 13; n > 0; n -= 2) h = fma(h, z * z, 1.0 / n);
  return fma(double(e), 0.6931471805599453, (z + z) * h);
}

// Weighs logits beside a reference, which is the best of a row or of a tile.
struct Scale {
  float best, per_logit, lowest_gap;

  DEVICE static Scale at(float temperature) {
    float per_logit = __fdiv_rn(LOG2_E, temperature);
    return {0.f, per_logit, __fdiv_rn(-127.f, per_logit)};
  }
  DEVICE static Scale raw() { return {0.f, LOG2_E, -127.f / LOG2_E}; }  // at(1), as constants
  DEVICE Scale beside(float reference) const { return {reference, per_logit, lowest_gap}; }

  // The part of a weight that is the same at every temperature.
  DEVICE static float gap(float x, float reference) {
    return FROM_PROBS ? __fdiv_rn(x, reference) : x - reference;
  }
  // `sum` plus the weight at that gap. The product is exact, so fusing it changes nothing.
  DEVICE float add(float sum, float gap) const {
    if (FROM_PROBS) return __fmaf_rn(fmaxf(gap, 0x1p-100f), 0x1p41f, sum);
    constexpr float MAGIC = 0x1.8p23f + 127;
    float d = fmaxf(gap, lowest_gap);
    float t = __fmaf_rn(d, per_logit, MAGIC);
    float f = __fmaf_rn(d, per_logit, MAGIC - t);
    float p = __fmaf_rn(0x1.5bba1ap31f, f, 0x1.3cea88p34f);
    p = __fmaf_rn(p, f, 0x1.c6b752p36f);
    p = __fmaf_rn(p, f, 0x1.ebf9bcp38f);
    p = __fmaf_rn(p, f, 0x1.62e42ap40f);
    p = __fmaf_rn(p, f, 0x1p41f);
    return __fmaf_rn(p, __uint_as_float(__float_as_uint(t) << 23), sum);
  }
  DEVICE float real_weight(float x) const { return add(0.f, gap(x, best)); }
  DEVICE u64 weight(float x) const { return u64(real_weight(x)); }
  DEVICE u64 weight_if(bool kept, float x) const { return weight(kept ? x : masked()); }

  // A tile's mass beside the row's best, from its sum beside its own.
  DEVICE u64 tile_mass(u64 sum, float tile_best) const {
    float share = real_weight(tile_best);
    return share < 1 ? 0 : u64(double(sum) * (double(share) * 0x1p-41));
  }

  // A key under which no token has weight.
  DEVICE u32 weightless_floor() const {
    float x = FROM_PROBS ? best * 0x1p-43f : best + lowest_gap * (42.5f / 127);
    return max(key_of(x) - 1, LOWEST_KEY);
  }
};

// The lowest key that min-p keeps.
DEVICE u32 min_p_floor(float min_p, float best, float temperature) {
  if (flush(min_p) == 0) return LOWEST_KEY;
  double bound =
      FROM_PROBS ? double(min_p) * best : fma(exact_log(min_p), double(temperature), double(best));
  float nearest = flush(float(bound));
  return max(key_of(nearest) + (nearest < bound), LOWEST_KEY);
}

DEVICE u64 top_p_target(float top_p, u64 mass) {
  return max(u64(ceil(double(flush(top_p)) * double(mass))), 1ull);
}

DEVICE float logprob(float x, float best, float temperature, u64 total) {
  double value = flush(x);
  double gap = FROM_PROBS ? exact_log(value / best) : (value - best) / temperature;
  return float(gap - exact_log(double(total) * 0x1p-41));
}

// u times 2^64, with 53 random bits.
DEVICE u64 philox_uniform(u64 seed, u64 position, u32 stream, u32 round) {
  u32 c0 = position, c1 = position >> 32, c2 = stream, c3 = round, k0 = seed, k1 = seed >> 32;
#pragma unroll
  for (int i = 0; i < 10; i++) {
    u64 a = u64(0xD2511F53u) * c0, b = u64(0xCD9E8D57u) * c2;
    c0 = u32(b >> 32) ^ c1 ^ k0, c1 = u32(b), c2 = u32(a >> 32) ^ c3 ^ k1, c3 = u32(a);
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return (u64(c0) << 32 | c1) & ~0x7ffull;
}

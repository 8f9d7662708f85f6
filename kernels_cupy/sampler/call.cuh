// The arguments of the sampler's kernels, as testbed/backends/gpu_sampling.py packs them.
// An output row is called a line, to tell it from the row of logits that it reads.
#pragma once
#include "exact.cuh"

DEVICE float from_float16(u32 bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
#else
  u32 size = bits & 0x7fff;
  float normal = __uint_as_float((size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23));
  return (bits & 0x8000 ? -1.f : 1.f) * (size < 0x400 ? size * 0x1p-24f : normal);
#endif
}

// One value a line, or one for all. `format` is the item size, BFLOAT, and the stride times 256.
// With no item size, `word` is the value itself: an integer, or the bits of a float32.
struct Column {
  i64 word, format;
  static constexpr int SIZE = 15, BFLOAT = 16;

  DEVICE i64 integer_at(i64 line, i64 offset = 0) const {
    i64 at = word + line * (format >> 8) + offset, value = word;
    int size = format & SIZE;
    if (size == 8) value = __ldg((const i64*)at);
    if (size == 4) value = __ldg((const int*)at);
    if (size == 2) value = __ldg((const unsigned short*)at);
    return value;
  }
  DEVICE float as_real(i64 bits) const {
    int size = format & SIZE;
    if (size == 8) return float(__longlong_as_double(bits));
    if (size == 2) return format & BFLOAT ? __uint_as_float(bits << 16) : from_float16(bits);
    return __uint_as_float(bits);
  }
  DEVICE float real_at(i64 line, i64 offset = 0) const { return as_real(integer_at(line, offset)); }
};

// `width` values a line.
struct Matrix {
  Column first;
  i64 item_stride, width;

  DEVICE i64 integer_at(i64 line, i64 i) const { return first.integer_at(line, i * item_stride); }
  DEVICE float real_at(i64 line, i64 i) const { return first.real_at(line, i * item_stride); }
};

struct Logits {
  i64 address, row_stride, item_stride, rows, vocab;  // strides are in bytes
  Column indices;                                     // no format: each line reads its own row
};

// The logits that `edit` changed, in token order, and the caller's bitmask.
struct Patch {
  int token;
  float value;
};
struct Span {
  int first, end;
};  // the patches of SPAN tokens; `first` is -1 if the line fails
constexpr int SPAN = 256;
struct Patches {
  Span* spans;
  Patch* patches;
  i64 capacity;  // patches a line
  Matrix allowed;
};

struct Parameters {
  Column seed, position;  // with UNIFORMS, `seed` holds them, as float64
  Column temperature, top_k, top_p, min_p;
  i64 joint, randomness;
};
constexpr int SEED_A_LINE = 0, SHARED_SEED = 1, UNIFORMS = 2;

// One line's parameters.
struct Settings {
  float temperature, top_p, min_p;  // temperature is 1 if greedy
  int top_k;                        // 0 if off
  bool greedy, joint, valid;
  i64 seed, position;

  // A lane reads each column, so that all of them cost the time of one load.
  DEVICE static Column column_of_lane(const Parameters& p) {
    int lane = lane_id();
    Column mine = p.seed;
    if (lane == 1) mine = p.position;
    if (lane == 2) mine = p.temperature;
    if (lane == 3) mine = p.top_k;
    if (lane == 4) mine = p.top_p;
    if (lane == 5) mine = p.min_p;
    return mine;
  }
  DEVICE static Settings read(const Parameters& p, int line, int vocab) {
    Column mine = column_of_lane(p);
    return from_words(p, mine, mine.integer_at(line), vocab);
  }
  DEVICE static Settings from_words(const Parameters& p, const Column& mine, i64 integer,
                                    int vocab) {
    float real = mine.as_real(integer);
    i64 seed = warp_broadcast(integer, 0), position = warp_broadcast(integer, 1),
        k = warp_broadcast(integer, 3);
    float t = warp_broadcast(real, 2), top_p = warp_broadcast(real, 4),
          min_p = warp_broadcast(real, 5);

    // Some are judged by their bits, since a comparison would take a subnormal for zero.
    bool greedy = __float_as_uint(t) << 1 == 0;
    double u = __longlong_as_double(seed);
    bool valid = (greedy | (t >= 1e-6f & t <= 1e6f)) & k >= -1 &
                 __float_as_uint(top_p) - 1 < 0x3f800000u & min_p >= 0 & min_p <= 1 &
                 position >= 0 & (p.randomness != UNIFORMS | (u >= 0 & u < 1));
    return {greedy ? 1.f : t, top_p,        flush(min_p), k > 0 && k < vocab ? int(k) : 0,
            greedy,           p.joint != 0, valid,        seed,
            position};
  }

  // u times 2^64.
  DEVICE u64 uniform(const Parameters& p, int line, u32 round) const {
    if (p.randomness == UNIFORMS) return u64(__longlong_as_double(seed) * 0x1p64);
    return philox_uniform(seed, position, p.randomness == SHARED_SEED ? line : 0, round);
  }
  DEVICE bool filtered() const { return !greedy && (top_k || top_p < 1 || min_p > 0); }
  DEVICE bool needs_row_mass() const {
    return !greedy && (top_p < 1 ? joint || !top_k : !top_k && min_p == 0);
  }
};

// What `sample` found out about a line, for the kernels that follow it.
struct Kept {
  u64 cutoff;  // the lowest rank kept; 0 if no filter is on
  u64 total;   // 0 if the line failed
  u64 target;  // of top-p
  u64 best_key;
};
constexpr u64 NO_TARGET = ~0ull >> 1;

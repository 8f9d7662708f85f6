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

  // Fetching is apart from decoding so that the loads of many columns are in flight together.
  DEVICE i64 fetch(i64 line, i64 offset = 0) const {
    i64 at = word + line * (format >> 8) + offset, raw = word;
    int size = format & SIZE;
    if (size == 8) raw = __ldg((const i64*)at);
    if (size == 4) raw = __ldg((const u32*)at);
    if (size == 2) raw = __ldg((const unsigned short*)at);
    return raw;
  }
  DEVICE i64 integer(i64 raw) const { return (format & SIZE) == 4 ? int(raw) : raw; }
  DEVICE float real(i64 raw) const {
    int size = format & SIZE;
    if (size == 8) return float(__longlong_as_double(raw));
    if (size == 2) return format & BFLOAT ? __uint_as_float(raw << 16) : from_float16(raw);
    return __uint_as_float(raw);
  }
  DEVICE i64 integer_at(i64 line) const { return integer(fetch(line)); }
  DEVICE float real_at(i64 line) const { return real(fetch(line)); }
};

// `width` values a line.
struct Matrix {
  Column first;
  i64 item_stride, width;

  DEVICE i64 integer_at(i64 line, i64 i) const { return first.integer(first.fetch(line, i * item_stride)); }
  DEVICE float real_at(i64 line, i64 i) const { return first.real(first.fetch(line, i * item_stride)); }
};

struct Logits {
  i64 address, row_stride, item_stride, rows, vocab;  // strides are in bytes
  Column indices;                                     // no format: each line reads its own row
};

// The logits that `edit` changed, in token order, and the caller's bitmask.
struct Patch { int token; float value; };
struct Span { int first, end; };  // the patches of SPAN tokens; `first` is -1 if the line fails
constexpr int SPAN = 256;
struct Patches {
  Span* spans;
  Patch* patches;
  i64 capacity;  // patches a line
  Matrix allowed;
};

struct Filters {
  Column temperature, top_k, top_p, min_p;
  i64 joint;
};

struct Randomness {
  Column seed, position;  // with UNIFORMS, `seed` holds them, as float64
  i64 mode;
  static constexpr int SEED_A_LINE = 0, SHARED_SEED = 1, UNIFORMS = 2;

  // u times 2^64.
  DEVICE u64 uniform(i64 raw_seed, i64 raw_position, int line, u32 round) const {
    if (mode == UNIFORMS) return u64(__longlong_as_double(raw_seed) * 0x1p64);
    u32 stream = mode == SHARED_SEED ? line : 0;
    return philox_uniform(seed.integer(raw_seed), position.integer(raw_position), stream, round);
  }
  DEVICE bool accepts(i64 raw_seed, i64 raw_position) const {
    double u = __longlong_as_double(raw_seed);
    return position.integer(raw_position) >= 0 && (mode != UNIFORMS || (u >= 0 && u < 1));
  }
};

// One line's filters.
struct Settings {
  float temperature, top_p, min_p;  // temperature is 1 if greedy
  int top_k;                        // 0 if off
  bool greedy, joint, valid;

  DEVICE static Settings read(const Filters& f, int line, int vocab) {
    i64 raw_t = f.temperature.fetch(line), raw_k = f.top_k.fetch(line);
    i64 raw_p = f.top_p.fetch(line), raw_min = f.min_p.fetch(line);
    float t = f.temperature.real(raw_t), p = f.top_p.real(raw_p), min_p = f.min_p.real(raw_min);
    i64 k = f.top_k.integer(raw_k);
    // By bits, since a comparison would take a subnormal for zero.
    bool greedy = __float_as_uint(t) << 1 == 0;
    bool valid = (greedy || (t >= 1e-6f && t <= 1e6f)) && k >= -1 &&
                 __float_as_uint(p) - 1 < 0x3f800000u && min_p >= 0 && min_p <= 1;
    return {greedy ? 1.f : t, p, flush(min_p), k > 0 && k < vocab ? int(k) : 0, greedy, f.joint != 0, valid};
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

// The arguments of the sampler's kernels, as testbed/backends/gpu_arguments.py packs them.
#pragma once
#include "exact.cuh"

template <class T>
DEVICE T* in_global(i64 address) {
  return (T*)__cvta_global_to_generic(address);
}
// An ordinary load, which stays behind `wait_for_previous_kernel`.
template <class T>
DEVICE T load(i64 address) {
  return *in_global<T>(address);
}

DEVICE void prefetch(i64 address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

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

// Unlike a cast, this keeps subnormals and takes no branch.
DEVICE float from_float64(i64 bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(x) : "d"(__longlong_as_double(bits)));
  return x;
#else
  return __longlong_as_double(bits);
#endif
}

// One value a request, or one for all. `format` is the item size, BFLOAT, and the stride times 256.
// With no item size, `word` is the value itself: an integer, or the bits of a float32.
struct Column {
  i64 word, format;
  static constexpr int SIZE = 15, BFLOAT = 16;

  DEVICE i64 address_of(i64 request) const { return word + request * (format >> 8); }

  // A load is waited for where its value is taken, so other loads can go out between the two.
  struct Fetched {
    u32 low, high, half;
  };
  DEVICE Fetched fetch(i64 request, i64 offset = 0) const {
    i64 at = address_of(request) + offset;
    int size = u32(format) & SIZE;
    return {size >= 4 ? load<u32>(at) : u32(word), size == 8 ? load<u32>(at + 4) : u32(word >> 32),
            size == 2 ? load<unsigned short>(at) : 0u};
  }
  DEVICE static i64 value(const Fetched& fetched, int size) {
    int unused_bits = 64 - 8 * size & 63;
    u64 bits = size == 2 ? fetched.half : u64(fetched.high) << 32 | fetched.low;
    return size == 2 ? bits : i64(bits << unused_bits) >> unused_bits;
  }
  DEVICE i64 integer_at(i64 request, i64 offset = 0) const {
    return value(fetch(request, offset), u32(format) & SIZE);
  }
  DEVICE float as_real(i64 bits) const {
    int size = u32(format) & SIZE;
    float wide = from_float64(bits), half = from_float16(bits);
    if (format & BFLOAT) half = __uint_as_float(bits << 16);
    return size == 8 ? wide : size == 2 ? half : __uint_as_float(bits);
  }
  DEVICE float real_at(i64 request, i64 offset = 0) const {
    return as_real(integer_at(request, offset));
  }
};

// `width` values a request.
struct Matrix {
  Column first;
  i64 item_stride, width;

  DEVICE i64 address_of(i64 request, i64 i) const {
    return first.address_of(request) + i * item_stride;
  }
  DEVICE i64 integer_at(i64 request, i64 i) const {
    return first.integer_at(request, i * item_stride);
  }
  DEVICE float real_at(i64 request, i64 i) const { return first.real_at(request, i * item_stride); }
};

// One draw of a call. A request has one, or with k drafts one for each of k + 1 places.
struct Output {
  int index, request, place;
};

struct Logits {
  i64 address, row_stride, place_stride, item_stride;  // in bytes
  i64 rows, places, vocab;
  Column indices;  // no format: each request reads its own row
  Column draft_len;

  DEVICE Output output(int index) const {
    int request = index;
    if (places > 1) request = u32(index) / u32(places);
    return {index, request, index - request * int(places)};
  }
  // 0 if the index is out of range, or the place lies past the request's drafts.
  DEVICE i64 address_of(const Output& at) const {
    if (!indices.format && !at.place) return address + at.request * row_stride;
    i64 source = indices.format ? indices.integer_at(at.request) : at.request;
    if (u64(source) >= u64(rows) || at.place > draft_len.integer_at(at.request)) return 0;
    return address + source * row_stride + at.place * place_stride;
  }
};

// The logits that `edit` changed, and the caller's bitmask. Each output has `stride` bytes of
// patches. A word says how many are in use, and a tree follows: a node for each tile, a node for
// each of its changed groups, and a float for each of their changed tokens.
struct Patches {
  i64 address, stride;  // no address: there are none
  Matrix allowed;
  i64 allowed_place_stride;
};
struct __align__(8) Node {
  u32 children;  // a bit for each of 32 that exists
  u32 first;     // where they lie, in bytes from the start of the output's patches

  DEVICE bool has(int child) const { return children >> child & 1; }
  DEVICE u32 offset_of(int child, int size) const {
    return first + size * __popc(children & ~(~0u << child));
  }
};

constexpr int TILE_NODES_AT = sizeof(Node);

struct Parameters {
  Column seed, position;  // with UNIFORMS, `seed` holds them, as float64
  Column temperature, top_k, top_p, min_p;
  i64 order, randomness, round;
};
constexpr int TOP_K_FIRST = 0, JOINT = 1, MIN_P_FIRST = 2;
constexpr int SEED_A_ROW = 0, SHARED_SEED = 1, UNIFORMS = 2;

// One output's parameters.
struct Settings {
  float temperature, top_p, min_p;  // temperature is 1 if greedy
  int top_k;                        // 0 if off
  bool greedy, filtered, needs_row_mass, min_p_first, valid;
  i64 seed, position;

  // A lane reads each column, so that all of them cost the time of one load.
  DEVICE static Column column_of_lane(const Parameters& p) { return (&p.seed)[min(lane_id(), 5)]; }
  DEVICE static Settings read(const Parameters& p, const Output& at, int vocab) {
    Column mine = column_of_lane(p);
    return from_words(p, mine, mine.integer_at(at.request), at.place, vocab);
  }
  DEVICE static Settings from_words(const Parameters& p, const Column& mine, i64 integer, int place,
                                    int vocab) {
    float real = mine.as_real(integer);
    float t = warp_broadcast(real, 2), top_p = warp_broadcast(real, 4),
          min_p = warp_broadcast(real, 5);
    i64 k = warp_broadcast(integer, 3), seed = warp_broadcast(integer, 0),
        first = warp_broadcast(integer, 1), position = u64(first) + place;

    // By their bits, since a comparison would take a negative subnormal for zero.
    auto at_most = [](float x, float most) {
      return __float_as_uint(x) <= __float_as_uint(most) | __float_as_uint(x) == ZERO_KEY;
    };
    double u = __longlong_as_double(seed);
    Settings f;
    f.valid = at_most(t, 1e6f) & at_most(top_p, 1) & min_p >= 0 & min_p <= 1 & k >= -1 &
              (first | position) >= 0 & (p.randomness != UNIFORMS | (u >= 0 & u < 1));
    f.greedy = t < 1e-6f, f.temperature = f.greedy ? 1.f : t;
    f.top_k = k > 0 && k < vocab ? int(k) : 0, f.top_p = top_p, f.min_p = flush(min_p);
    f.filtered = !f.greedy & (f.top_k != 0 | top_p < 1 | f.min_p > 0);
    f.min_p_first = p.order == MIN_P_FIRST & f.min_p > 0;
    f.needs_row_mass =
        !f.greedy & (!f.filtered | (top_p < 1 & (p.order == JOINT | !f.top_k) & !f.min_p_first));
    f.seed = seed, f.position = position;
    return f;
  }

  // u times 2^64.
  DEVICE u64 uniform(const Parameters& p, int request, u32 round) const {
    if (p.randomness == UNIFORMS) return u64(__longlong_as_double(seed) * 0x1p64);
    return philox_uniform(seed, position, p.randomness == SHARED_SEED ? request : 0, round);
  }
};

// What `sample` found out about an output, for the kernels that follow it.
struct Kept {
  u64 cutoff;  // the lowest rank kept; 0 if no filter is on
  u64 total;   // 0 if the output failed
  u64 target;  // of top-p
  u64 best_key;
  u64 raw_total, raw_best_key;  // only with raw logprobs
  u64 has_top;                  // the best tokens' logprobs have been written
};
constexpr u64 NO_TARGET = ~0ull >> 1;

// Where logprobs go. Any address may be null.
struct Logprobs {
  float* drawn;
  i64 raw;  // of the unedited row at temperature 1, and not of the kept set
  Column earlier;
  float* cumulative;
  i64 top;  // how many of the best tokens are listed
  int* top_tokens;
  float* top_values;
  u32* tile_bests;  // from `sample` to `top_logprobs`

  DEVICE void write_top(i64 index, int place, int token, float value) const {
    top_tokens[index * top + place] = token, top_values[index * top + place] = value;
  }
  DEVICE void write(int index, float value) const {
    drawn[index] = value;
    if (cumulative) cumulative[index] = flush(earlier.real_at(index)) + value;
  }
};

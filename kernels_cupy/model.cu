// The synthetic model, which testbed/models/synthetic.py states in NumPy.
#include "warp.cuh"

constexpr u32 GOLDEN = 0x9E3779B9u, MIX_A = 0x7FEB352Du, MIX_B = 0x846CA68Bu;
constexpr int ZERO_LOGIT_BITS = 0x49800000, NAN_BITS = 0x7FC00000;
constexpr float NAT = 1.0f / (1 << 23), END_LOGIT = 64.0f;

// ROW of testbed/core/batch.py.
struct Row {
  int slot, length, count, offset, token, samples, poisoned, step;
  i64 prefix;
  u64 seed;
  int position, for_the_sampler[4];
  u32 context;
};

struct Cache {
  u32* kv;
  const int* tables;
  const i64* starts;
  i64 block_size, table_entries;
  i64 spare;  // the slot past the last block, which takes the accesses of a broken table
};

struct Shape {
  i64 vocab, end_token, end_threshold;
};

DEVICE u32 mix(u32 h) {
  h = (h ^ (h >> 16)) * MIX_A;
  h = (h ^ (h >> 15)) * MIX_B;
  return h ^ (h >> 16);
}

DEVICE u32 token_hash(u32 token, u32 position) {
  return mix(token * GOLDEN + (position + 1) * MIX_B);
}

DEVICE u32& kv_at(const Cache& cache, int slot, int position) {
  int size = cache.block_size;
  i64 entry = cache.starts[slot] + position / size, at = -1;
  if (entry >= 0 && entry < cache.table_entries)
    at = i64(cache.tables[entry]) * size + position % size;
  return cache.kv[at >= 0 && at < cache.spare ? at : cache.spare];
}

// The hash of a row's tokens so far. The host gives it where another row may be writing that slot.
DEVICE u32 prefix_of(const Cache& cache, const Row& row) {
  return row.prefix >= 0 ? u32(row.prefix) : kv_at(cache, row.slot, row.length - 1);
}

// A block a row: write the KV of its chunk of tokens, but for the last, which `decode` takes.
extern "C" __global__ void prefill(Cache cache, Row* rows, const int* chunks) {
  const Row row = rows[blockIdx.x];
  int count = row.count - 1;
  if (row.slot < 0 || count == 0) return;
  u32 before = prefix_of(cache, row);
  for (int first = 0; first < count; first += blockDim.x) {
    int i = first + threadIdx.x;
    u32 own = i < count ? token_hash(chunks[row.offset + i], row.length + i) : 0, total;
    u32 value = before + block_exclusive_sum(own, total) + own;
    if (i < count) kv_at(cache, row.slot, row.length + i) = value;
    before += total;
  }
  if (threadIdx.x == 0)  // every thread read the row before the sum's barrier
    rows[blockIdx.x].length += count, rows[blockIdx.x].prefix = -1;
}

// One block: write the KV of a token for every row, then read each row's context back.
// The sampler leaves each step's tokens in the first line of `sampled`, and this moves those of
// step s to line s + 1. So its arguments never change.
extern "C" __global__ void decode(Cache cache, Row* rows, i64 count, int* sampled) {
  wait_for_previous_kernel();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    Row row = rows[i];
    if (row.slot < 0) continue;
    if (row.step > 0) {
      row.token = sampled[row.step * count + i] = sampled[i];
      rows[i].position = row.position + 1;
    }
    kv_at(cache, row.slot, row.length) = prefix_of(cache, row) + token_hash(row.token, row.length);
    rows[i].length = row.length + 1, rows[i].prefix = -1, rows[i].step = row.step + 1;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int slot = rows[i].slot, length = rows[i].length;
    if (slot < 0) continue;
    u32 last = kv_at(cache, slot, length - 1);
    rows[i].context = mix(last + mix(kv_at(cache, slot, (u64(last) * u32(length)) >> 32)));
  }
}

// `parts` blocks a row.
extern "C" __global__ void fill_logits(const Row* rows, Shape shape, i64 parts, float* logits) {
  int line = blockIdx.x / int(parts), part = blockIdx.x % int(parts), vocab = shape.vocab;
  wait_for_previous_kernel();
  int poisoned_token = rows[line].poisoned ? vocab / 2 : -1;
  u32 context = rows[line].context;
  u32 key = mix(context + GOLDEN);
  int end_token = key < shape.end_threshold ? shape.end_token : -1;
  float* out = logits + i64(line) * vocab;
#pragma unroll 4
  for (int token = part * blockDim.x + threadIdx.x; token < vocab; token += parts * blockDim.x) {
    u32 h = context + token * GOLDEN;
    float uniform = int(mix((h ^ (h >> 15)) * MIX_A + key) >> 8) + 1;
    float logit = float(ZERO_LOGIT_BITS - __float_as_int(uniform)) * NAT;
    if (token == end_token) logit = END_LOGIT;
    out[token] = token == poisoned_token ? __int_as_float(NAN_BITS) : logit;
  }
}

// A block a check, which is (slot, offset in `tokens`, length, result). The result is the first
// position whose KV is wrong, or else the length.
extern "C" __global__ void first_wrong(Cache cache, int* checks, const int* tokens) {
  int* check = checks + 4 * blockIdx.x;
  int slot = check[0], offset = check[1], length = check[2], first = length;
  for (int i = threadIdx.x; i < length && first == length; i += blockDim.x) {
    u32 before = i ? kv_at(cache, slot, i - 1) : 0;
    if (kv_at(cache, slot, i) != before + token_hash(tokens[offset + i], i)) first = i;
  }
  first = -block_max(-first);
  if (threadIdx.x == 0) check[3] = first;
}

// A block a (source, target) pair.
extern "C" __global__ void copy_blocks(const u32* origin, u32* kv, i64 block_size,
                                       const int* pairs) {
  i64 source = pairs[2 * blockIdx.x] * block_size, target = pairs[2 * blockIdx.x + 1] * block_size;
  for (i64 i = threadIdx.x; i < block_size; i += blockDim.x) kv[target + i] = origin[source + i];
}

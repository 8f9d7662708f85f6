// The synthetic model, which testbed/models/synthetic.py states in NumPy.
// kernels_numba/batch_layout.py explains rows, places and lines.
#include "warp.cuh"

constexpr u32 GOLDEN = 0x9E3779B9u, MIX_A = 0x7FEB352Du, MIX_B = 0x846CA68Bu;
constexpr u32 GROUP_TAG = 0x632BE5ABu;
constexpr int ZERO_LOGIT_BITS = 0x49800000, NAN_BITS = 0x7FC00000, MINUS_INFINITY_BITS = -0x800000;
constexpr float NAT = 1.0f / (1 << 23), END_LOGIT = 64.0f;
constexpr int NO_TOKEN = -2, NO_DRAFT = -1, RIGHT_DRAFT = -2, IN_KERNEL = 1;

struct Row {
  u64 seed;
  int slot, computed, length, position, count, offset, token, drafts;
  int sampled_by, poisoned, active, finish;
  u32 prefix, context;
  int unverified, first_query, check_end, prompt_len, max_len, hashed, counted, history_len;
  int for_the_sampler[8];
  int min_tokens, top_logprobs, variant, needs, bias_count, end_count, stop_words, mask_words;
};

struct Group {
  i64 window, block_size;
};

struct Cache {
  u32* kv;
  const int* tables;
  const i64* starts;
  const Group* groups;
  i64 group_count, stride, table_entries;
  i64 spare;  // the slot past the last block, which takes the accesses of a broken table
};

// What changes from one plan to the next. Kernels' arguments do not, so that graphs can be kept.
struct Progress {
  int line, halted, places, chunks_at;
};

struct Batch {
  Progress* progress;
  Row* rows;
  i64 count;
  int* lists;  // a line for each row, which begins with its history
  i64 list_words, stops_at;
  const int* drafts;
  // For each variant of the sampler, and then for each line: the rows' tokens, and if `width` is
  // over 1 their logprobs, top tokens and top logprobs.
  const int* drawn;
  int* lines;
  i64 width, top;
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

DEVICE i64 locate(const Cache& cache, int slot, int group, int position) {
  u32 size = cache.groups[group].block_size, index = position / size;
  u64 entry = cache.starts[slot * cache.group_count + group] + index;
  int block = entry < cache.table_entries ? cache.tables[entry] : -1;
  u64 at = block * cache.stride + (position - index * size);
  return at < cache.spare ? at : cache.spare;
}

DEVICE void store(const Cache& cache, int slot, int position, u32 prefix) {
  for (int group = 0; group < cache.group_count; ++group)
    cache.kv[locate(cache, slot, group, position)] = prefix + group * GROUP_TAG;
}

DEVICE int window_start(const Cache& cache, int group, int query) {
  int window = cache.groups[group].window;
  return window && query >= window ? query + 1 - window : 0;
}

DEVICE u32 read_context(const Cache& cache, int slot, int length) {
  u32 context = 0;
  for (int group = 0; group < cache.group_count; ++group) {
    int first = window_start(cache, group, length - 1);
    u32 last = cache.kv[locate(cache, slot, group, length - 1)];
    int earlier = first + int((u64(last) * u32(length - first)) >> 32);
    u32 h = mix(last + mix(cache.kv[locate(cache, slot, group, earlier)]));
    if (cache.groups[group].window) h = mix(h + cache.kv[locate(cache, slot, group, first)]);
    context += h;
  }
  return context;
}

// Keep what the sampler drew for a row, before it draws again. Returns the token.
DEVICE int record(const Batch& batch, const Row& row, int i, int* lines, int line) {
  const int* from = batch.drawn + row.variant * batch.width * batch.count;
  int* to = lines + line * batch.width * batch.count;
  bool sampled = row.slot >= 0 && row.active && row.sampled_by == IN_KERNEL;
  int token = sampled ? from[i] : NO_TOKEN;
  to[i] = token;
  if (batch.width == 1) return token;
  to[batch.count + i] = sampled && row.variant % 3 ? from[batch.count + i] : 0;
  for (int j = 0; j < batch.top; ++j) {
    i64 at = 2 * batch.count + i * batch.top + j, value_at = at + batch.count * batch.top;
    bool asked = sampled && j < row.top_logprobs;
    to[at] = asked ? from[at] : -1;
    to[value_at] = asked ? from[value_at] : MINUS_INFINITY_BITS;
  }
  return token;
}

// Each stop is its length and then its tokens.
DEVICE bool stops_here(const Row& row, const int* stops, const int* history) {
  for (int at = 0; at < row.stop_words; at += stops[at] + 1) {
    int size = stops[at], matched = stops[at + size] == row.token;
    while (matched && matched < size && matched < row.position &&
           stops[at + size - matched] == history[row.length - 1 - matched])
      ++matched;
    if (matched == size) return true;
  }
  return false;
}

// Give a row its token of `line`, and say whether it goes on to the next place.
DEVICE void advance(const Cache& cache, const Batch& batch, Row& row, int i, int line, int places) {
  int token = record(batch, row, i, batch.lines, line);
  row.active = false;
  if (token == NO_TOKEN) return;
  int* history = batch.lists + i * batch.list_words;
  if (row.history_len) history[row.history_len++] = token < 0 ? 0 : token;
  row.token = token, row.length += 1, row.position += 1;
  const int* stops = history + batch.stops_at;
  bool stopped = row.position > row.min_tokens && stops_here(row, stops, history);
  row.finish = token < 0 || stopped || row.length >= row.max_len;
  if (places == 1) return;
  const int* drafts = batch.drafts + line * batch.count + i;
  row.active = !row.finish && (drafts[0] == RIGHT_DRAFT || drafts[0] == token);
  // Drafts that were not accepted have KV all the same, in slots that will be written again.
  u32 prefix = row.prefix;
  for (int place = 0; !row.active && drafts[place * batch.count] != NO_DRAFT; ++place) {
    prefix += token_hash(drafts[place * batch.count], row.computed + place);
    store(cache, row.slot, row.computed + place, prefix);
  }
}

// Copy `staged[0]` words from the host's memory, or a word for each thread if that is more.
// Unlike a call of the driver it can be part of a graph, whatever the size.
extern "C" __global__ void upload(const int* staged, int* input) {
  int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  int count = staged[0];
  input[first] = staged[first];  // without waiting for the count to cross the bus
  for (int i = first + stride; i < count; i += 4 * stride) {
    int words[4];  // which cross it together
    for (int j = 0; j < 4; ++j) words[j] = staged[min(i + j * stride, count - 1)];
    for (int j = 0; j < 4 && i + j * stride < count; ++j) input[i + j * stride] = words[j];
  }
}

// A block a row: write the KV of its chunk of tokens, but for the last, which `decode` takes.
extern "C" __global__ void prefill(Cache cache, Batch batch) {
  Row& row = batch.rows[blockIdx.x];
  int slot = row.slot, start = row.computed, count = row.count - 1;
  if (slot < 0 || count <= 0) return;
  const int* tokens = batch.drafts + batch.progress->chunks_at + row.offset;
  u32 before = row.prefix;
  for (int first = 0; first < count; first += blockDim.x) {
    int i = first + threadIdx.x;
    u32 own = i < count ? token_hash(tokens[i], start + i) : 0, total;
    u32 value = before + block_exclusive_sum(own, total) + own;
    if (i < count) store(cache, slot, start + i, value);
    before += total;
  }
  if (threadIdx.x == 0)  // every thread read the row before the sum's barrier
    row.computed = start + count, row.prefix = before;
}

// One block: take in the last line's tokens, write a token's KV for each row that is active, and
// read its context back. After a step that ends a row it halts, and later launches do nothing.
extern "C" __global__ void decode(Cache cache, Batch batch) {
  wait_and_start_next_kernel();
  const Progress progress = *batch.progress;
  // A step's time is this kernel's chain of loads, so a thread keeps its first row in registers.
  const bool has_row = threadIdx.x < batch.count;
  Row &kept = batch.rows[has_row ? threadIdx.x : 0], first = kept;
  auto for_own_rows = [&](auto work) {
    if (has_row) work(first, threadIdx.x);
#pragma unroll 1
    for (int i = threadIdx.x + blockDim.x; i < batch.count; i += blockDim.x) work(batch.rows[i], i);
  };
  if (progress.halted) return;

  int line = progress.line, ended = 0;
  if (line)
    for_own_rows([&](Row& row, int i) {
      advance(cache, batch, row, i, line - 1, progress.places);
      ended |= row.finish;
    });
  bool new_step = progress.places == 1 || line % progress.places == 0;
  bool halted = __syncthreads_or(ended) && new_step;
  if (threadIdx.x == 0) batch.progress->halted = halted, batch.progress->line = line + !halted;
  if (!halted) {
    for_own_rows([&](Row& row, int) {
      if (new_step) row.active = row.slot >= 0;
      if (!row.active || !row.count) return;
      row.prefix += token_hash(row.token, row.computed);
      store(cache, row.slot, row.computed++, row.prefix);
    });
    __syncthreads();
    for_own_rows([&](Row& row, int) {
      if (row.active) row.context = read_context(cache, row.slot, row.computed);
    });
  }
  if (!has_row) return;
  kept.computed = first.computed, kept.length = first.length, kept.position = first.position;
  kept.token = first.token, kept.active = first.active, kept.finish = first.finish;
  kept.prefix = first.prefix, kept.context = first.context, kept.history_len = first.history_len;
}

// `parts` blocks a row.
extern "C" __global__ void fill_logits(Row* rows, Shape shape, i64 parts, float* logits) {
  int line = blockIdx.x / int(parts), part = blockIdx.x % int(parts), vocab = shape.vocab;
  wait_for_previous_kernel();
  int poisoned_token = rows[line].poisoned ? vocab / 2 : -1;
  u32 context = rows[line].context;
  u32 key = mix(context + GOLDEN);
  int end_token = key < shape.end_threshold ? shape.end_token : -1;
  float* out = logits + i64(line) * vocab;
#pragma unroll 2
  for (int first = 4 * (part * blockDim.x + threadIdx.x); first < vocab;
       first += 4 * int(parts) * blockDim.x) {
    auto logit = [&](int token) {
      u32 h = context + token * GOLDEN;
      float uniform = int(mix((h ^ (h >> 15)) * MIX_A + key) >> 8) + 1;
      return float(ZERO_LOGIT_BITS - __float_as_int(uniform)) * NAT;
    };
    if (vocab % 4 == 0)
      *(float4*)(out + first) = {logit(first), logit(first + 1), logit(first + 2),
                                 logit(first + 3)};
    else
      for (int token = first; token < min(first + 4, vocab); ++token) out[token] = logit(token);
    if (u32(end_token - first) < 4) out[end_token] = END_LOGIT;
    if (u32(poisoned_token - first) < 4) out[poisoned_token] = __int_as_float(NAN_BITS);
  }
}

// A block a row: record the last line, and sum the KV that the row could read. `report` is in the
// host's memory. It gets the lines done, whether the batch has halted, the checksums and the lines.
extern "C" __global__ void __launch_bounds__(1024) finish(Cache cache, Batch batch, int* report) {
  wait_for_previous_kernel();
  const Progress progress = *batch.progress;
  const Row row = batch.rows[blockIdx.x];
  int *lines = report + 2 + batch.count, recorded = progress.line - !progress.halted;
  if (threadIdx.x == blockDim.x - 1 && !progress.halted) {
    record(batch, row, blockIdx.x, batch.lines, recorded);
    record(batch, row, blockIdx.x, lines, recorded);
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < recorded * batch.width * batch.count;
       i += gridDim.x * blockDim.x)
    lines[i] = batch.lines[i];

  int end = row.computed < row.check_end ? row.computed : row.check_end;
  u32 sum = 0;
  for (int group = 0; group < cache.group_count && row.slot >= 0; ++group) {
    int first = window_start(cache, group, row.first_query);
#pragma unroll 4
    for (int position = first + threadIdx.x; position < end; position += blockDim.x) {
      i64 at = locate(cache, row.slot, group, position);
      sum += cache.kv[at] * (at == cache.spare ? 0 : 2u * position + 1);
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x) return;
  report[2 + blockIdx.x] = sum;
  if (blockIdx.x == 0) report[0] = progress.line, report[1] = progress.halted;
}

// A block a (source, target) pair.
extern "C" __global__ void copy_blocks(const u32* origin, u32* kv, i64 block_size,
                                       const int* pairs) {
  i64 source = pairs[2 * blockIdx.x] * block_size, target = pairs[2 * blockIdx.x + 1] * block_size;
  for (i64 i = threadIdx.x; i < block_size; i += blockDim.x) kv[target + i] = origin[source + i];
}

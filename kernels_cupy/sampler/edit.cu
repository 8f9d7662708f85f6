// Bias, penalties and bans as a sparse list of changed logits, so that no row is copied.
// A block takes PACK tokens a thread of one line, and reads all of the line's lists.
#include "row.cuh"

struct Edits {
  Matrix bias_tokens, bias_values, history, end_tokens;
  Column history_len, prompt_len, repetition, presence, frequency, ngram_size, min_tokens;
};

// A token's mark is these flags over the number of times that it was generated.
constexpr u32 BANNED = 1u << 31, BIASED = 1u << 30, SEEN = 1u << 29;
constexpr int MAX_CHUNK = 512 * PACK;

DEVICE bool is_finite(float x) { return fabsf(x) < -masked(); }

extern "C" __global__ void __launch_bounds__(MAX_CHUNK / PACK)
    edit(Logits logits, Edits e, Patches out) {
  __shared__ u32 marks[MAX_CHUNK];
  __shared__ float biases[MAX_CHUNK];
  int chunk = blockDim.x * PACK, chunks = (logits.vocab + chunk - 1) / chunk;
  int line = blockIdx.x / chunks, start = blockIdx.x % chunks * chunk;
  Row row = Row::open(logits, out, line);
  i64 length = e.history_len.integer_at(line), prompt = e.prompt_len.integer_at(line);
  i64 ngram = e.ngram_size.integer_at(line), min_tokens = e.min_tokens.integer_at(line);
  float repetition = e.repetition.real_at(line);
  float presence = flush(e.presence.real_at(line)), frequency = flush(e.frequency.real_at(line));
  bool bad = !row.address || prompt < 0 || length < prompt || length > e.history.width ||
             ngram < 0 || min_tokens < 0 || !(repetition >= 1e-6f && repetition <= 1e6f) ||
             !is_finite(presence) || !is_finite(frequency);
  if (bad) length = 0;
  FOR_EACH_IN_BLOCK (i, chunk) marks[i] = 0;
  __syncthreads();

  // Entries for lower tokens bound the patches before this block's, so blocks need not talk.
  int lower = 0;
  auto is_mine = [&](i64 token) {
    bad |= token >= row.vocab, lower += token >= 0 && token < start;
    return token >= start && token < min(start + chunk, row.vocab);
  };
  FOR_EACH_IN_BLOCK (i, e.bias_tokens.width) {
    i64 token = e.bias_tokens.integer_at(line, i);
    if (!is_mine(token)) continue;
    if (atomicOr(marks + token - start, BIASED) & BIASED)
      bad = true;
    else
      biases[token - start] = flush(e.bias_values.real_at(line, i));
  }
  FOR_EACH_IN_BLOCK (i, e.end_tokens.width) {
    i64 token = e.end_tokens.integer_at(line, i);
    if (is_mine(token) && length - prompt < min_tokens) atomicOr(marks + token - start, BANNED);
  }
  FOR_EACH_IN_BLOCK (i, length) {
    i64 token = e.history.integer_at(line, i), matched = 1;
    bad |= token < 0;
    if (!is_mine(token)) continue;
    while (matched < ngram && matched <= i &&
           e.history.integer_at(line, i - matched) == e.history.integer_at(line, length - matched))
      matched++;
    atomicOr(marks + token - start, matched == ngram ? SEEN | BANNED : SEEN);
    if (i >= prompt) atomicAdd(marks + token - start, 1);
  }
  bad = __syncthreads_or(bad);

  int mine = threadIdx.x * PACK, marked = 0, all;
  for (int i = mine; i < mine + PACK; i++) marked += marks[i] != 0 && !bad;
  int first = min(block_sum(lower), start);
  first += block_exclusive_sum(marked, all);
  int end = warp_broadcast(first + marked, WARP - 1);
  if (lane_id() == 0 && start + mine < row.vocab)
    out.spans[i64(line) * ((row.vocab + SPAN - 1) / SPAN) + (start + mine) / SPAN] =
        bad ? Span{-1, 0} : Span{first, end};

  Patch* patch = out.patches + line * out.capacity + first;
  for (int i = mine; i < mine + PACK && marked; i++) {
    u32 mark = marks[i], times = mark % SEEN;
    if (!mark) continue;
    float x = flush(row.logit(start + i));
    if (mark & BIASED) x = flush(x + biases[i]);
    if (mark & SEEN) x = flush(x > 0 ? __fdiv_rn(x, repetition) : x * repetition);
    if (times) x = flush(x - flush(frequency * times)) - presence;
    *patch++ = {start + i, mark & BANNED ? x + masked() : x};
  }
}

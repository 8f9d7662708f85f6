// Bias, penalties and bans as a sparse tree of changed logits, so that no row is copied.
// A block takes each output, and passes over its lists twice: to see which tokens they name, and
// to mark what they say of each. Then it works out the logit of each named token.
#include "row.cuh"

struct Edits {
  Matrix bias_tokens, bias_values, history, end_tokens, bad_words, drafts;
  Column history_len, prompt_len, repetition, presence, frequency, ngram_size, min_tokens;
};

// What shared memory holds at a time, and room among an output's patches for more marks.
struct EditLayout {
  i64 marks_at;
  i64 chunk;  // tokens
  i64 marks;  // those past so many go to `marks_at`
};

// What the lists say of a token.
struct __align__(8) Mark {
  u32 token;  // under these flags
  u32 times;  // that it was generated
};
constexpr u32 BANNED = 1u << 31, BIASED = 1u << 30, SEEN = 1u << 29;
constexpr int GROUPS_A_THREAD = WARP / 2, BATCH = 8, SLOTS_AT_ONCE = 5;
enum Pass { NAME, MARK };

DEVICE bool is_finite(float x) { return fabsf(x) < -masked(); }

struct Editor {
  const Edits& e;
  int request, vocab;
  int given, length, prompt, ngram;  // the history is the given tokens, and then the drafts
  bool bans_end, uses_history, bad;
  float repetition, presence, frequency;

  DEVICE Editor(const Edits& e, const Output& at, int vocab)
      : e(e), request(at.request), vocab(vocab) {
    Column mine = (&e.history_len)[min(lane_id(), 6)];  // so that one load reads all
    i64 integer = mine.integer_at(request);
    float real = mine.as_real(integer);
    i64 history_len = warp_broadcast(integer, 0), prompt_len = warp_broadcast(integer, 1),
        size = warp_broadcast(integer, 5), min_tokens = warp_broadcast(integer, 6);
    repetition = warp_broadcast(real, 2), presence = flush(warp_broadcast(real, 3));
    frequency = flush(warp_broadcast(real, 4));
    bad = prompt_len < 0 | history_len<prompt_len | history_len> e.history.width | size < 0 |
          min_tokens < 0 | !(repetition >= 1e-6f & repetition <= 1e6f) | !is_finite(presence) |
          !is_finite(frequency);
    given = bad ? 0 : history_len, prompt = bad ? 0 : prompt_len, length = given + at.place;
    ngram = size > length ? 0 : size, bans_end = length - prompt < min_tokens;
    uses_history = repetition != 1 | presence != 0 | frequency != 0 | ngram != 0;
  }

  DEVICE i64 history_at(int i) const {
    return i < given ? e.history.integer_at(request, i) : e.drafts.integer_at(request, i - given);
  }
  DEVICE bool repeats_ngram(int i) const {
    int matched = 1;
    while (matched < ngram && matched <= i &&
           history_at(i - matched) == history_at(length - matched))
      matched++;
    return matched == ngram;
  }
  DEVICE bool completes_bad_word(int i) const {
    auto word_at = [&](int j) {
      return j >= 0 && j < e.bad_words.width ? e.bad_words.integer_at(request, j) : -1;
    };
    if (word_at(i + 1) >= 0) return false;
    int back = 1;
    while (word_at(i - back) >= 0 && back <= length &&
           word_at(i - back) == history_at(length - back))
      back++;
    return word_at(i - back) < 0;
  }

  DEVICE float edited(float x, const Mark& mark, const float* bias) const {
    x = flush(x);
    if (mark.token & BIASED) x = flush(x + flush(*bias));
    if (mark.token & SEEN) x = flush(x > 0 ? __fdiv_rn(x, repetition) : x * repetition);
    if (mark.times) x = flush(x - flush(frequency * mark.times)) - presence;
    return mark.token & BANNED ? x + masked() : x;
  }
};

// The tokens from `start` to `end`, while they are worked on.
struct Chunk {
  u32 start, end;
  u32 *named, *first_slot;  // of each group
  Mark *near, *far;         // of each slot: in shared memory, and from `near_slots` on in global
  u32 near_slots;
  float* values;

  // Each branch knows where its accesses go, which makes them much quicker.
  template <class Use>
  DEVICE auto with_mark(u32 slot, Use use) const {
    return near_slots == ~0u || slot < near_slots ? use(near[slot]) : use(far[slot]);
  }

  template <class T>
  DEVICE bool holds(T token) const {
    return token >= T(start) && token < T(end);
  }
  DEVICE void name(u32 token) const {
    atomicOr(named + (token - start) / GROUP, 1u << token % GROUP);
  }
  DEVICE u32 slot_of(u32 token) const {
    u32 group = (token - start) / GROUP;
    return Node{named[group], first_slot[group]}.offset_of(token % GROUP, 1);
  }
  // Returns the flags that it had.
  DEVICE u32 mark(u32 token, u32 flag, bool generated) const {
    return with_mark(slot_of(token), [&](Mark& mark) {
      if (generated) atomicAdd(&mark.times, 1);
      return atomicOr(&mark.token, token | flag);
    });
  }
};

// Bias, bans and drafts, which are short lists. A bias waits where its logit will go.
DEVICE void pass_over_lists(Pass pass, Editor& editor, const Row& row, const Chunk& chunk) {
  const Edits& e = editor.e;
  int ends_at = e.bias_tokens.width, words_at = ends_at + e.end_tokens.width,
      drafts_at = words_at + e.bad_words.width;
  FOR_EACH_IN_BLOCK (entry, drafts_at + editor.length - editor.given) {
    Matrix list = e.bias_tokens;
    int i = entry;
    u32 flag = BIASED;
    if (entry >= ends_at) list = e.end_tokens, i = entry - ends_at, flag = BANNED;
    if (entry >= words_at) list = e.bad_words, i = entry - words_at;
    if (entry >= drafts_at) list = e.drafts, i = entry - drafts_at, flag = SEEN;
    i64 token = list.integer_at(editor.request, i);
    editor.bad |= token >= row.vocab;
    if (!chunk.holds(token)) continue;
    if (flag == SEEN && !editor.uses_history) continue;
    if (flag == BANNED && !(entry < words_at ? editor.bans_end : editor.completes_bad_word(i)))
      continue;
    if (pass == NAME) {
      chunk.name(token);
      continue;
    }
    if (chunk.mark(token, flag, flag == SEEN) & flag & BIASED)
      editor.bad = true;
    else if (flag == BIASED)
      chunk.values[chunk.slot_of(token)] = e.bias_values.real_at(editor.request, i);
  }
  FOR_EACH_IN_BLOCK (i, pass == MARK && editor.ngram ? editor.length : 0) {
    i64 token = editor.history_at(i);
    if (chunk.holds(token) && editor.repeats_ngram(i)) chunk.mark(token, BANNED, false);
  }
}

// The given history. A thread takes a batch of entries at a time, so that their loads overlap.
template <Pass PASS>
DEVICE void pass_over_history(Editor& editor, const Row& row, const Chunk& chunk) {
  if (PASS == MARK && !editor.uses_history) return;
  const Matrix& history = editor.e.history;
  bool wide = (history.first.format & Column::SIZE) == 8;
  i64 line = history.first.address_of(editor.request);
#pragma unroll 1
  for (int first = threadIdx.x; first < editor.given; first += BATCH * THREADS) {
    u32 tokens[BATCH], upper_words = 0, highest = 0;
    auto address = [&](int j) {
      return line + u32(min(first + j * THREADS, editor.given - 1)) * history.item_stride;
    };
#pragma unroll
    for (int j = 0; j < BATCH; j++) tokens[j] = load<u32>(address(j));
    if (PASS == NAME && wide) {
#pragma unroll
      for (int j = 0; j < BATCH; j++) upper_words |= load<u32>(address(j) + 4);
    }
#pragma unroll
    for (int j = 0, i = first; j < BATCH; j++, i += THREADS) {
      highest = max(highest, tokens[j]);
      if (i >= editor.given || !editor.uses_history || !chunk.holds(tokens[j])) continue;
      if (PASS == NAME) chunk.name(tokens[j]);
      if (PASS == MARK) chunk.mark(tokens[j], SEEN, i >= editor.prompt);
    }
    if (PASS == NAME) editor.bad |= upper_words != 0 | highest >= u32(row.vocab);
  }
}

DEVICE void write_values(const Editor& editor, const Row& row, const Chunk& chunk, int slots) {
#pragma unroll 1
  for (int first = threadIdx.x; first < slots; first += SLOTS_AT_ONCE * THREADS) {
    Mark marks[SLOTS_AT_ONCE];
    float logits[SLOTS_AT_ONCE];
#pragma unroll
    for (int j = 0; j < SLOTS_AT_ONCE; j++)
      marks[j] = chunk.with_mark(min(first + j * THREADS, slots - 1), [](Mark& m) { return m; });
#pragma unroll
    for (int j = 0; j < SLOTS_AT_ONCE; j++) logits[j] = row.raw_logit(marks[j].token & LAST_TOKEN);
#pragma unroll
    for (int j = 0, slot = first; j < SLOTS_AT_ONCE; j++, slot += THREADS)
      if (slot < slots)
        chunk.values[slot] = editor.edited(logits[j], marks[j], chunk.values + slot);
  }
}

// Gives each named token a slot, and writes the chunk's nodes. Two threads share a tile. The
// groups' nodes and then the values go from `used` on, which moves past them. Returns the number of
// slots.
DEVICE u32 write_nodes(Chunk& chunk, i64 patches, u32& used) {
  int first = threadIdx.x * GROUPS_A_THREAD;
  bool inside = first / WARP < tiles_in(chunk.end - chunk.start);
  __align__(16) u32 named[GROUPS_A_THREAD] = {};
  __align__(16) u32 first_slot[GROUPS_A_THREAD];
  u32 children = 0, tokens = 0;
#pragma unroll
  for (int j = 0; j < GROUPS_A_THREAD / 4 && inside; j++)
    ((uint4*)named)[j] = ((uint4*)(chunk.named + first))[j];
#pragma unroll
  for (int j = 0; j < GROUPS_A_THREAD; j++)
    children |= u32(named[j] != 0) << j, tokens += __popc(named[j]);
  u64 total, before = block_exclusive_sum(u64(__popc(children)) << 32 | tokens, total);
  u32 slot = before, node_at = used + sizeof(Node) * (before >> 32),
      values_at = used + sizeof(Node) * (total >> 32);
  children |= __shfl_xor_sync(ALL_LANES, children, 1, WARP) << GROUPS_A_THREAD;
  Node* tiles = in_global<Node>(patches + TILE_NODES_AT) + chunk.start / TILE;
  if (inside && first % WARP == 0) tiles[first / WARP] = {children, node_at};
#pragma unroll
  for (int j = 0; j < GROUPS_A_THREAD; j++) {
    if (named[j]) *in_global<Node>(patches + node_at) = {named[j], values_at + 4 * slot};
    first_slot[j] = slot, slot += __popc(named[j]), node_at += named[j] ? sizeof(Node) : 0;
  }
#pragma unroll
  for (int j = 0; j < GROUPS_A_THREAD / 4 && inside; j++)
    ((uint4*)(chunk.first_slot + first))[j] = ((uint4*)first_slot)[j];
  chunk.values = in_global<float>(patches + values_at);
  used = values_at + 4 * (u32(total) + u32(total) % 2);
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    edit(Logits logits, const __grid_constant__ Edits e, Patches out, EditLayout layout) {
  extern __shared__ __align__(16) u32 memory[];
  Output at = logits.output(blockIdx.x);
  int groups = layout.chunk / GROUP;
  wait_for_previous_kernel();
  Row row = Row::open(logits, out, at);
  if (!row.address) return;
  Editor editor(e, at, row.vocab);
  i64 patches = out.address + at.index * out.stride;
  u32 used = TILE_NODES_AT + sizeof(Node) * tiles_in(row.vocab);

#pragma unroll 1
  for (u32 start = 0; start < row.vocab; start += layout.chunk) {
    Chunk chunk = {start, min(start + u32(layout.chunk), u32(row.vocab)), memory, memory + groups};
    FOR_EACH_IN_BLOCK (i, groups / 4) ((uint4*)chunk.named)[i] = {};
    __syncthreads();
    pass_over_history<NAME>(editor, row, chunk), pass_over_lists(NAME, editor, row, chunk);
    __syncthreads();

    u32 slots = write_nodes(chunk, patches, used);
    auto mark_and_write = [&](u32 near_slots) {
      chunk.near = (Mark*)(memory + 2 * groups), chunk.near_slots = near_slots;
      chunk.far = in_global<Mark>(patches + layout.marks_at);
      FOR_EACH_IN_BLOCK (i, slots) chunk.with_mark(i, [](Mark& mark) { mark = {}; });
      __syncthreads();
      pass_over_history<MARK>(editor, row, chunk), pass_over_lists(MARK, editor, row, chunk);
      __syncthreads();
      write_values(editor, row, chunk, slots);
    };
    if (slots <= layout.marks)
      mark_and_write(~0u);  // a copy with no branches for `far`
    else
      mark_and_write(layout.marks);
    editor.bad = __syncthreads_or(editor.bad);
  }

  if (threadIdx.x) return;
  if (editor.bad) {  // a NaN for token 0 fails the row
    *in_global<Node>(patches + TILE_NODES_AT) = {1, used};
    *in_global<Node>(patches + used) = {1, used + 8};
    *in_global<float>(patches + used + 8) = not_a_number();
    used += 16;
  }
  *in_global<u32>(patches) = used;
}

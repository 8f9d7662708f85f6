// From logits to a token and its logprob in one launch. A cluster of blocks takes each output.
// THREADS is the size of a block, and RESIDENT how many blocks a multiprocessor must hold.
#include "filter.cuh"
#include "greedy.cuh"

DEVICE Draw draw_from_cut(const Row& row, const Summaries& s, const Scale& scale, const Cut& cut) {
  Draw drawn = draw_by_tiles(row, s, scale, cut.cutoff, workspace().uniform);
  drawn.target = cut.target;
  return drawn;
}

// The whole cluster does this, once the first block has said what the others cannot know. It stays
// a call, so that the other paths do not spill for its sake.
__device__ __noinline__ Draw sweep_and_draw() {
  const Workspace& w = workspace();
  Row row = w.row;
  Summaries s(row.vocab);
  Scale scale = w.scale.beside(value_of(w.row_best_key));
  Cut cut = cut_row(row, s, scale, w.settings, w.limits);
  return block_in_cluster() ? Draw{} : draw_from_cut(row, s, scale, cut);
}

DEVICE void call_for_a_sweep(const Limits& limits) {
  Workspace& w = workspace();
  if (threadIdx.x == 0) w.limits = limits;
  if (threadIdx.x > 0 && threadIdx.x < cluster_size()) *in_block(&w.called, threadIdx.x) = true;
  __syncthreads();
  cluster_release_writes();
  cluster_reclaim(), cluster_release();
}

// What the other blocks do after their scan. True if they are to sweep.
DEVICE bool wait_for_a_call() {
  Workspace& w = workspace();
  cluster_release(), cluster_reclaim();
  if (!warp_ballot(w.called)) return false;
  const Workspace& first = *in_block(&w, 0);
  if (threadIdx.x == 0) w.limits = first.limits, w.row_best_key = first.row_best_key;
  __syncthreads();
  cluster_release();
  return true;
}

// The best tokens of an unedited row head its sorted list, which spares `top_logprobs` its work.
// The last warps write them, while the first draws.
DEVICE void write_top_from_few(const Logprobs& out, float best) {
  Workspace& w = workspace();
  if (threadIdx.x == 0) w.has_top = true;
#pragma unroll 1
  for (int place = THREADS - 1 - threadIdx.x; place < out.top; place += THREADS) {
    u64 rank = w.few_ranks[place];
    out.write_top(w.output, place, token_at(rank), logprob(value_at(rank), best, 1, w.raw_total));
  }
}

// The first block takes over once the row is scanned and known to be sound. It releases the others.
DEVICE Draw choose(const Row& row, const Summaries& s, const Scale& scale, bool filtered,
                   bool needs_row_mass, const Logprobs& logprobs, bool draws) {
  const Settings& f = workspace().settings;
  Cut cut = {0, NO_TARGET};
  u64 share = needs_row_mass ? weigh_tiles(s, scale) : 0;
  if (filtered) {
    Limits limits = {scale.weightless_floor(), min_p_floor(f.min_p, scale.best, f.temperature), 0};
    if (needs_row_mass) limits.row_mass = block_sum(share);
    // Unless top-p needs the mass of all that top-k keeps, min-p can come first.
    if (f.top_p == 1 || limits.row_mass || f.min_p_first)
      limits.floor = max(limits.floor, limits.likely);
    int n = shortlist(row, s, scale, f, limits);
    if (n == TOO_MANY) return call_for_a_sweep(limits), sweep_and_draw();
    cluster_release();
    if (n <= FEW) {
      sort_few(n, scale);
      if (!EDITED && logprobs.raw && logprobs.top <= n) write_top_from_few(logprobs, scale.best);
      return draw_from_few(n, f, limits, workspace().uniform);
    }
    cut = cut_list(s, n, scale, f, limits);
  } else {
    cluster_release();
  }
  if (!draws) return {0, 0, block_sum(share)};
  // Greedy is the draw at u = 0 from the best logit's ties.
  bool greedy = !filtered && !needs_row_mass;
  if (greedy) {
    cut.cutoff = lowest_rank(key_of(scale.best));
    FOR_EACH_TILE (tile, s) s.tile_mass[tile] = s.tile_best()[tile] == key_of(scale.best);
  }
  Draw drawn = draw_from_cut(row, s, scale, cut);
  if (greedy) drawn.cutoff = rank_of(scale.best, drawn.token), drawn.total = ONE;
  return drawn;
}

// Adds up the raw row's mass. The last warps do it, while the first weigh the other findings.
DEVICE void weigh_raw_row(const Summaries& s, const Finding* found) {
  Workspace& w = workspace();
#pragma unroll 1
  for (int first = THREADS - WARP - s.first_tile * WARP; first < s.tiles; first += THREADS) {
    int tile = min(first + lane_id(), s.tiles - 1);
    u32 best = w.raw_row_best_key;
    u64 mass =
        Scale::raw().beside(value_of(best)).tile_mass(found[tile].mass, value_of(found[tile].best));
    mass = warp_sum(tile == first + lane_id() ? mass : 0);
    if (lane_id() == 0) atomic_add_wide(&w.raw_total, mass);
  }
}

// Blocks that start together also finish their scans together, and leave memory idle while they
// draw. So half of the first wave starts late, by about the time that a draw takes.
DEVICE void stagger(int index, int wave) {
#if __CUDA_ARCH__ >= 700
  if (gridDim.x > wave && index < wave && 2 * index >= wave) __nanosleep(8000);
#endif
}

// Any of these may be null. Without `tokens`, only the mass of an unfiltered row is found.
struct Results {
  int* tokens;
  bool* ok;
  Kept* kept;

  DEVICE bool are_mine() const { return threadIdx.x == 0 && block_in_cluster() == 0; }
  DEVICE void write(int token, const Kept& found) const {
    int index = workspace().output;
    if (tokens) tokens[index] = token;
    if (ok) ok[index] = token >= 0;
    if (kept) kept[index] = found;
  }
};

// `wave` is how many outputs the GPU takes at a time.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    sample(Results results, Logits logits, const __grid_constant__ Parameters parameters,
           Logprobs logprobs, i64 wave, Patches edits) {
  Output at = logits.output(cluster_index());
  Summaries s(logits.vocab);
  Workspace& w = workspace();
  wait_for_previous_kernel();
  if (RESIDENT > 1) stagger(at.index, wave);

  // One warp works out the settings for all, while the first tiles are on their way.
  bool is_last_warp = warp_ballot(threadIdx.x == THREADS - 1);
  Column column = {};
  Column::Fetched word = {};
  if (is_last_warp) column = Settings::column_of_lane(parameters), word = column.fetch(at.request);
  Row row = Row::open(logits, edits, at);
  Fetched first_tile;
  if (FETCHES_EARLY && row.address) first_tile = fetch_own_tile(row, s, s.first_tile);
  open_workspace();
  if (is_last_warp) {
    // The shuffle keeps the compiler from waiting for the word before the tile's loads are out.
    int size = warp_broadcast(int(column.format & Column::SIZE), lane_id());
    Settings read =
        Settings::from_words(parameters, column, Column::value(word, size), at.place, row.vocab);
    if (lane_id() == 0) w.settings = read, w.scale = Scale::at(read.temperature);
    if (lane_id() == 0) w.row = row, w.output = at.index;
  }
  Row nearby = with_patches_nearby(row);
  __syncthreads();

  const Settings& f = w.settings;
  Scale scale = w.scale;
  bool greedy = warp_ballot(f.greedy), filtered = warp_ballot(f.filtered),
       needs_row_mass = warp_ballot(f.needs_row_mass),
       is_unscaled = warp_ballot(f.temperature == 1);
  if (warp_ballot(!row.address) || (greedy && !results.tokens)) {
    if (results.are_mine()) results.write(-1, {});
    if (results.are_mine() && logprobs.drawn) logprobs.write(at.index, masked());
    return cluster_reclaim();
  }
  if (greedy && !logprobs.drawn && !logprobs.raw && !logprobs.top) {
    if (!FETCHES_EARLY) first_tile = fetch_own_tile(row, s, s.first_tile);
    u64 rank = find_best_rank(nearby, s, first_tile), best = rank >> TOKEN_BITS;
    bool sound = f.valid && is_finite_key(best);
    if (results.are_mine())
      results.write(sound ? token_at(rank) : -1, {rank, sound * ONE, 0, best});
    return cluster_reclaim();
  }

  if (threadIdx.x == THREADS - 1 && block_in_cluster() == 0)
    w.uniform = greedy ? 0 : f.uniform(parameters, at.request, parameters.round);
  if (!FETCHES_EARLY) first_tile = fetch_own_tile(row, s, s.first_tile);
  // At temperature 1, an unedited row's sums are its raw sums.
  bool same_sums = !EDITED && needs_row_mass && is_unscaled;
  scan(nearby, s, scale, {needs_row_mass, logprobs.raw && !same_sums, filtered}, first_tile);
  const Finding* listed = logprobs.raw && !same_sums ? s.raw_found : s.found;
  if (block_in_cluster()) {
    if (wait_for_a_call()) sweep_and_draw(), cluster_reclaim();
    return;
  }

  if (logprobs.raw) raise_to_best(w.raw_row_best_key, s, listed);
  FOR_EACH_IN_BLOCK (tile, logprobs.tile_bests ? s.tiles : 0)
    logprobs.tile_bests[i64(w.output) * s.tiles + tile] = listed[tile].best;
  u32 best = finish_scan(s, filtered);
  if (logprobs.raw) weigh_raw_row(s, listed);
  Draw drawn = {-1};
  if (warp_ballot(f.valid) && is_finite_key(best))
    drawn = choose(row, s, scale.beside(value_of(best)), filtered, needs_row_mass, logprobs,
                   results.tokens);
  else
    cluster_release();
  if (threadIdx.x == 0) {
    Kept kept = {drawn.cutoff, drawn.total, drawn.target, w.row_best_key};
    if (logprobs.raw && drawn.total)
      kept.raw_total = w.raw_total, kept.raw_best_key = w.raw_row_best_key,
      kept.has_top = w.has_top;
    results.write(drawn.token, kept);
    if (logprobs.drawn) {
      float temperature = w.settings.temperature;
      logprobs.write(w.output, drawn.total
                                   ? logprob_of(w.row, drawn.token, kept, logprobs.raw, temperature)
                                   : masked());
    }
  }
  cluster_reclaim();
}

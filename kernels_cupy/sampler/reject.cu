// The pivot rejection sampler, a block for each output. It runs after `sample`, whose token is its
// fallback. It is here to be studied, and is not tuned.
#include "draw.cuh"

struct Live {
  u64 cutoff, count, mass;
};

// Counts and weighs the ranks from `cutoff` up, and leaves each tile's weight in `tile_mass`.
DEVICE Live weigh_from(const Row& row, const Scale& scale, const Summaries& s, u64 cutoff) {
  u64 count = 0, mass = 0;
  for (int tile = warp_id(); tile < tiles_in(row.vocab); tile += warp_count()) {
    u64 of_tile = 0;
    for (int token = tile * TILE + lane_id(); token < min((tile + 1) * TILE, row.vocab);
         token += WARP) {
      float x = row.logit(token);
      if (rank_of(x, token) >= cutoff) count++, of_tile += scale.weight(x);
    }
    mass += of_tile, of_tile = warp_sum(of_tile);
    if (lane_id() == 0) s.tile_mass[tile] = of_tile;
  }
  count = block_sum(count);
  return {cutoff, count, block_sum(mass)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    reject(Logits logits, const __grid_constant__ Parameters parameters, Patches edits,
           const Kept* all_kept, i64 max_rounds, int* tokens, int* rounds, Logprobs logprobs) {
  Output at = logits.output(blockIdx.x);
  Kept kept = all_kept[at.index];
  Row row = Row::open(logits, edits, at);
  Settings f = Settings::read(parameters, at, row.vocab);
  if (threadIdx.x == 0) rounds[at.index] = kept.total && !f.greedy ? max_rounds + 1 : 0;
  if (!kept.total || f.greedy) return;

  Scale scale = Scale::at(f.temperature).beside(value_of(kept.best_key));
  u32 floor = min_p_floor(f.min_p, scale.best, f.temperature);
  auto excludes = [&](const Live& ahead, float x) {
    return (f.top_k && ahead.count >= f.top_k) || ahead.mass >= kept.target || key_of(x) < floor;
  };
  Summaries s(row.vocab);
  u64 cutoff = weigh_from(row, scale, s, lowest_rank(LOWEST_KEY)).cutoff;
  float high = scale.best;
  for (int round = 1; round <= max_rounds; round++) {
    int token =
        draw_by_tiles(row, s, scale, cutoff, f.uniform(parameters, at.request, round)).token;
    float x = flush(row.logit(token)), pivot = flush(float((double(x) + high) * 0.5));
    Live ahead = weigh_from(row, scale, s, rank_of(x, token) + 1);
    if (!excludes(ahead, x)) {
      if (threadIdx.x) return;
      tokens[at.index] = token, rounds[at.index] = round;
      if (logprobs.drawn)
        logprobs.write(at.index, logprob_of(row, token, kept, logprobs.raw, f.temperature));
      return;
    }
    Live over = weigh_from(row, scale, s, lowest_rank(key_of(pivot) + 1));
    if (excludes(over, pivot))
      cutoff = over.cutoff;
    else
      cutoff = weigh_from(row, scale, s, ahead.cutoff).cutoff, high = pivot;
  }
}

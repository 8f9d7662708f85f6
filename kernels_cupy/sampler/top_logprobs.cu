// The best tokens and their logprobs, after `sample`. A block takes each output, so RESIDENT is 2.
#include "search.cuh"

// A key that `wanted` tokens reach. For a few, the tiles' maxima give it without a scan.
DEVICE u32 find_floor(const Row& row, const Summaries& s, const Scale& scale, const u32* tile_bests,
                      u32 floor, int wanted) {
  if (tile_bests) {
    FOR_EACH_TILE (tile, s) {
      u32 best = s.found[tile].best = s.tile_best()[tile] = tile_bests[tile];
      atomicAdd(workspace().level_counts + level_of(scale, value_of(best)), 1);
    }
    take_tiles_as_groups(s);
  } else {
    scan(row, s, scale, {}, fetch_own_tile(row, s, s.first_tile));
    finish_scan(s, true);
    count_groups(s, scale);
  }
  return floor_of_groups(s, scale, floor, wanted);
}

// Lists the best `wanted` tokens from `floor` up, and perhaps some more.
DEVICE int list_best(const Row& row, const Summaries& s, const Scale& scale, u32 floor,
                     int wanted) {
  int n = list_candidates(row, s, floor);
  if (n < TOO_MANY) return n;

  Workspace& w = workspace();
  u64 cutoff = search_row(row, s, scale, floor, COUNT, wanted, 0);
  __syncthreads();
  clear_census();
  __syncthreads();
  FOR_EACH_IN_BLOCK (token, row.vocab) {
    if (rank_of(value_of(s.tile_best()[token / TILE]), token) < cutoff) continue;
    u64 rank = rank_of(row.logit(token), token);
    if (rank >= cutoff) w.candidates[atomicAdd(&w.census.members, 1)] = rank;
  }
  __syncthreads();
  return w.census.members;
}

// `out.tile_bests` may be given if `out.top` is at most the number of tiles.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    top_logprobs(Logits logits, const __grid_constant__ Parameters parameters, Patches edits,
                 const Kept* all_kept, Logprobs out) {
  Output at = logits.output(blockIdx.x);
  Summaries s(logits.vocab);
  open_workspace();
  __syncthreads();
  wait_for_previous_kernel();
  Kept kept = all_kept[at.index];
  if (kept.has_top) return;
  Row row = Row::open(logits, edits, at);
  float temperature = out.raw ? 1 : Settings::read(parameters, at, row.vocab).temperature;
  Scale scale =
      Scale::at(temperature).beside(value_of(out.raw ? kept.raw_best_key : kept.best_key));
  int n = 0, top = out.top;
  if (kept.total) {
    u32 floor =
        out.raw ? LOWEST_KEY : max(scale.weightless_floor(), u32(kept.cutoff >> TOKEN_BITS));
    const u32* tile_bests = out.tile_bests ? out.tile_bests + i64(at.index) * s.tiles : nullptr;
    n = list_best(row, s, scale, find_floor(row, s, scale, tile_bests, floor, top), top);
  }

  // What is not shown ranks under all that is, and is written as padding.
  const u64* ranks = workspace().candidates;
  FOR_EACH_IN_BLOCK (i, max(n, top)) {
    int place = i < n ? 0 : i;
#pragma unroll 1
    for (int j = 0; j < n && i < n && place < top; j += 4)
#pragma unroll
      for (int k = j; k < j + 4; k++) place += k < n && ranks[k] > ranks[i];
    if (place >= top) continue;
    if (i < n && (out.raw || (ranks[i] >= kept.cutoff && scale.weight(value_at(ranks[i])))))
      out.write_top(at.index, place, token_at(ranks[i]),
                    logprob(value_at(ranks[i]), scale.best, temperature,
                            out.raw ? kept.raw_total : kept.total));
    else
      out.write_top(at.index, place, -1, masked());
  }
}

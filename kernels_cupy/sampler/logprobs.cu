// The logprobs of the drawn token and of the best tokens, after `sample`.
#include "search.cuh"

struct Logprobs {
  i64 raw;  // of the unedited row at temperature 1, and not of the kept set
  float* drawn;
  Column earlier;
  float* cumulative;
  i64 top;
  int* top_tokens;
  float* top_values;
};

// Lists the best `wanted` tokens from `floor` up, and perhaps some more.
DEVICE int list_best(const Row& row, const Summaries& s, const Scale& scale, u32 floor,
                     int wanted) {
  count_groups(s, scale);
  floor = floor_of_groups(s, scale, floor, wanted);
  int n = list_candidates(row, s, floor, 0);
  if (n < TOO_MANY) return n;

  Workspace& w = workspace();
  u64 cutoff = search_row(row, s, scale, floor, COUNT, wanted, 0);
  team_reclaim(), team_release();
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

extern "C" __global__ void __launch_bounds__(THREADS)
    logprobs(Logits logits, Patches edits, Parameters parameters, const int* tokens,
             const Kept* all_kept, Logprobs out) {
  int line = team_line();
  Row row = Row::open(logits, edits, line);
  Summaries s(row.vocab);
  Kept kept = all_kept[line];
  float temperature = out.raw ? 1 : Settings::read(parameters, line, row.vocab).temperature;
  Scale scale = Scale::at(temperature);
  bool scans = kept.total && (out.raw || out.top);
  clear_levels(), clear_census();
  if (scans) scan(row, s, scale, out.raw, fetch_own_tile(row, s, s.first_tile()));
  scale.best = value_of(scans ? gather_scan(s, out.top) : kept.best_key);
  if (scans && out.raw) kept.total = block_sum(weigh_tiles(s, scale)), kept.cutoff = 0;
  int n = scans && out.top
              ? list_best(row, s, scale, out.raw ? LOWEST_KEY : scale.weightless_floor(), out.top)
              : 0;
  if (scans) team_reclaim();
  if (team_place()) return;

  if (threadIdx.x == 0) {
    float value = kept.total ? logprob(row.logit(tokens[line]), scale.best, temperature, kept.total)
                             : masked();
    out.drawn[line] = value;
    if (out.cumulative) out.cumulative[line] = flush(out.earlier.real_at(line)) + value;
  }
  int* top_tokens = out.top_tokens + line * out.top;
  float* top_values = out.top_values + line * out.top;
  FOR_EACH_IN_BLOCK (i, out.top) top_tokens[i] = -1, top_values[i] = masked();
  __syncthreads();
  const u64* ranks = workspace().candidates;
  auto shown = [&](u64 rank) {
    return rank >= kept.cutoff && (out.raw || scale.weight(value_at(rank)));
  };
  FOR_EACH_IN_BLOCK (i, n) {
    if (!shown(ranks[i])) continue;
    int place = 0;
    for (int j = 0; j < n && place < out.top; j++) place += ranks[j] > ranks[i] && shown(ranks[j]);
    if (place == out.top) continue;
    top_tokens[place] = token_at(ranks[i]);
    top_values[place] = logprob(value_at(ranks[i]), scale.best, temperature, kept.total);
  }
}

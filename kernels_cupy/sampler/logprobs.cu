// The logprobs of the drawn token and of the best tokens, after `sample`.
#include "filter.cuh"

struct Logprobs {
  i64 raw;  // of the unedited row at temperature 1, and not of the kept set
  float* drawn;
  Column earlier;
  float* cumulative;
  i64 top;
  int* top_tokens;
  float* top_values;
};

// Lists the ranks from `cutoff` up where the filters had too many ties to.
DEVICE int list_from(const Row& row, const Summaries& s, u64 cutoff) {
  Workspace& w = workspace();
  __syncthreads();
  if (threadIdx.x == 0) w.candidate_count = 0;
  __syncthreads();
  FOR_EACH_IN_BLOCK(token, row.vocab) {
    if (rank_of(value_of(s.tile_best[token / TILE]), token) < cutoff) continue;
    u64 rank = rank_of(row.logit(token), token);
    if (rank >= cutoff) w.candidates[atomicAdd(&w.candidate_count, 1)] = rank;
  }
  __syncthreads();
  return w.candidate_count;
}

extern "C" __global__ void __launch_bounds__(1024) logprobs(
    Logits logits, Patches edits, Parameters parameters, const int* tokens, const Kept* all_kept, Logprobs out) {
  team_started();
  int line = team_line();
  Row row = Row::open(logits, edits, line);
  Kept kept = all_kept[line];
  float temperature = out.raw ? 1 : Settings::read(parameters, line, row.vocab).temperature;
  Scale scale = Scale::at(temperature);
  bool scans = kept.total && (out.raw || out.top);
  if (scans && !team_place()) clear_bins();
  team_wait();
  if (scans) scan(row, scale, out.top, out.raw), team_wait();
  if (team_place()) {
    while (scans && out.top && follow_order(row, scale)) {}
    return;
  }

  Summaries s(row.vocab);
  scale = scale.beside(value_of(scans ? best_key(s) : kept.best_key));
  if (scans && out.raw) kept.total = block_sum(weigh_tiles(s, scale)), kept.cutoff = 0;
  if (threadIdx.x == 0) {
    float value = kept.total ? logprob(row.logit(tokens[line]), scale.best, temperature, kept.total) : masked();
    out.drawn[line] = value;
    if (out.cumulative) out.cumulative[line] = flush(out.earlier.real_at(line)) + value;
  }
  int* top_tokens = out.top_tokens + line * out.top;
  float* top_values = out.top_values + line * out.top;
  FOR_EACH_IN_BLOCK(i, out.top) top_tokens[i] = -1, top_values[i] = masked();
  if (!scans || !out.top) return;

  Settings best_n = {temperature, 1.f, 0.f, int(min(out.top, i64(row.vocab)))};
  Cut cut = apply_filters(row, scale, best_n, out.raw ? LOWEST_KEY : scale.weightless_floor(), 0);
  dismiss_team();
  u64 cutoff = max(cut.cutoff, kept.cutoff);
  int n = cut.listed == TOO_MANY ? list_from(row, s, cutoff) : cut.listed;
  const u64* ranks = workspace().candidates;
  auto shown = [&](u64 rank) { return rank >= cutoff && (out.raw || scale.weight(value_at(rank))); };
  FOR_EACH_IN_BLOCK(i, n) {
    if (!shown(ranks[i])) continue;
    int place = 0;
    for (int j = 0; j < n; j++) place += ranks[j] > ranks[i] && shown(ranks[j]);
    top_tokens[place] = token_at(ranks[i]);
    top_values[place] = logprob(value_at(ranks[i]), scale.best, temperature, kept.total);
  }
}

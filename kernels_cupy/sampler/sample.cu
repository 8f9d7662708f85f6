// From logits to a token in one launch. A team of blocks takes each line.
#include "filter.cuh"

#ifndef PREFETCH
#define PREFETCH (4 / ITEM_BYTES)
#endif

// The leader's part, once the row is scanned and known to be sound.
DEVICE Draw choose(const Row& row, const Summaries& s, const Scale& scale, const Settings& f, u64 u) {
  Cut cut = {0, NO_TARGET};
  u64 share = f.needs_row_mass() ? weigh_tiles(s, scale) : 0;
  if (f.filtered()) {
    Limits limits = {scale.weightless_floor(), min_p_floor(f.min_p, scale.best, f.temperature), 0};
    if (f.needs_row_mass()) limits.row_mass = block_sum(share);
    // Unless top-p needs the mass of all that top-k keeps, min-p can come first.
    if (f.top_p == 1 || limits.row_mass) limits.floor = max(limits.floor, limits.likely);
    int n = shortlist(row, s, scale, f, limits);
    if (n == TOO_MANY) cut = cut_row(row, scale, f.top_k, f.top_p, limits);
    dismiss_team();
    if (n <= FEW) return draw_from_few(n, scale, f, limits, u);
    if (n < TOO_MANY) cut = cut_list(s, n, scale, f, limits);
  } else {
    dismiss_team();
  }
  if (f.greedy) {
    // The draw at u = 0 from the best logit's ties.
    cut.cutoff = lowest_rank(key_of(scale.best)), u = 0;
    FOR_EACH_IN_BLOCK(tile, s.tiles) s.tile_mass[tile] = s.tile_best[tile] == key_of(scale.best);
  }
  __syncthreads();
  Draw drawn = draw_by_tiles(row, s, scale, cut.cutoff, u);
  if (f.greedy) drawn.kept = {rank_of(scale.best, drawn.token), ONE};
  drawn.kept.target = cut.target;
  return drawn;
}

// `ahead` is how many lines the GPU works on at a time. `ok` and `kept` may be null.
extern "C" __global__ void __launch_bounds__(1024) sample(
    int* tokens, bool* ok, Kept* kept, Logits logits, Patches edits, Parameters parameters, i64 ahead) {
  int line = team_line();
  Summaries s(logits.vocab);
  Column column = Settings::column_of_lane(parameters);
  if (!team_place()) clear_levels(), clear_census();
  wait_for_previous_kernel();
  Row row = Row::open(logits, edits, line);
  row.prefetch(first_tile(), 1);
  Settings f = Settings::read(parameters, column, line, row.vocab);
  Scale scale = Scale::at(f.temperature);
  bool valid = f.valid && row.address;
  if (valid) scan(row, s, scale, f.needs_row_mass());
  // Blocks finish their scans together, and memory would stand idle until the next lines start.
  if (line + ahead < gridDim.x && team_size() == 1) Row::open(logits, edits, line + ahead).prefetch(warp_id() * PREFETCH, PREFETCH);
  team_arrive();
  u64 u = f.uniform(parameters, line, 0);
  team_wait();
  if (team_place()) return serve_leader(row, scale, f.filtered());

  u32 best = valid ? gather_summaries(s, f.filtered()) : 0;
  Draw drawn = {-1};
  if (best >= LOWEST_KEY && best <= HIGHEST_KEY) drawn = choose(row, s, scale.beside(value_of(best)), f, u);
  else dismiss_team();
  if (threadIdx.x == 0) {
    tokens[line] = drawn.token, drawn.kept.best_key = best;
    if (ok) ok[line] = drawn.token >= 0;
    if (kept) kept[line] = drawn.kept;
  }
  outlast_team(f.filtered());
}

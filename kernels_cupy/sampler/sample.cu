// From logits to a token in one launch. A team of blocks takes each line.
#include "draw.cuh"
#include "filter.cuh"

extern "C" __global__ void __launch_bounds__(1024) sample(
    Logits logits, Patches edits, Parameters parameters, int* tokens, bool* ok, Kept* kept) {
  team_started();
  wait_for_previous_kernel();
  int line = team_line();
  Row row = Row::open(logits, edits, line);
  row.prefetch_tile(first_tile());
  Settings f = Settings::read(parameters, line, row.vocab);
  bool valid = f.valid && row.address;
  u64 u = f.greedy || team_place() ? 0 : f.uniform(parameters, line, 0);
  Scale scale = Scale::at(f.temperature);
  if (f.filtered() && !team_place()) clear_bins();
  team_wait();

  Summaries s(row.vocab);
  u32 best = 0;
  if (valid) {
    scan(row, scale, f.filtered(), f.needs_row_mass());
    team_wait();
    if (team_place() && f.filtered())
      while (follow_order(row, scale)) {}
    if (!team_place()) best = best_key(s);
  }
  if (team_place()) return;

  Cut cut = {0, NO_TARGET};
  bool sound = best >= LOWEST_KEY && best <= HIGHEST_KEY;
  scale = scale.beside(value_of(best));
  if (sound && f.filtered()) {
    u64 row_mass = f.needs_row_mass() ? block_sum(weigh_tiles(s, scale)) : 0;
    cut = apply_filters(row, scale, f, scale.weightless_floor(), row_mass);
  } else if (sound && f.greedy) {
    // The draw at u = 0 from the best logit's ties.
    FOR_EACH_IN_BLOCK(tile, s.tiles) s.tile_mass[tile] = s.tile_best[tile] == best;
    cut.cutoff = lowest_rank(best);
  } else if (sound) {
    weigh_tiles(s, scale);
  }
  if (valid && f.filtered()) dismiss_team();
  __syncthreads();

  Draw drawn = sound ? draw(row, scale, s.tile_mass, cut.cutoff, u) : Draw{-1, 0};
  if (threadIdx.x) return;
  tokens[line] = drawn.token;
  if (ok) ok[line] = sound;
  if (sound && f.greedy) cut.cutoff = rank_of(scale.best, drawn.token), drawn.total = ONE;
  if (kept) kept[line] = {cut.cutoff, drawn.total, cut.target, best};
}

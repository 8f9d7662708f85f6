// From logits to a token in one launch. A team of blocks takes each line.
// THREADS is the size of a block, and RESIDENT how many blocks a multiprocessor must hold.
#include "filter.cuh"

DEVICE Draw draw_from_cut(const Row& row, const Summaries& s, const Scale& scale, const Cut& cut) {
  Draw drawn = draw_by_tiles(row, s, scale, cut.cutoff, workspace().uniform);
  drawn.kept.target = cut.target;
  return drawn;
}

// Where registers are short this stays a call, so that the other paths do not spill for its sake.
#if RESIDENT == 1
DEVICE
#else
__device__ __noinline__
#endif
Draw sweep_and_draw(Row row, Scale scale, Limits limits) {
  Summaries s(row.vocab);
  return draw_from_cut(row, s, scale, cut_row(row, s, scale, workspace().settings, limits));
}

// Takes over once the row is scanned and known to be sound.
DEVICE Draw choose(const Row& row, const Summaries& s, const Scale& scale, bool filtered,
                   bool needs_row_mass) {
  const Settings& f = workspace().settings;
  Cut cut = {0, NO_TARGET};
  u64 share = needs_row_mass ? weigh_tiles(s, scale) : 0;
  if (filtered) {
    Limits limits = {scale.weightless_floor(), min_p_floor(f.min_p, scale.best, f.temperature), 0};
    if (needs_row_mass) limits.row_mass = block_sum(share);
    // Unless top-p needs the mass of all that top-k keeps, min-p can come first.
    if (f.top_p == 1 || limits.row_mass) limits.floor = max(limits.floor, limits.likely);
    int n = shortlist(row, s, scale, f, limits);
    if (n <= FEW) return draw_from_few(n, scale, f, limits, workspace().uniform);
    if (n == TOO_MANY) return sweep_and_draw(row, scale, limits);
    cut = cut_list(s, n, scale, f, limits);
  }
  // Greedy is the draw at u = 0 from the best logit's ties.
  bool greedy = !filtered && !needs_row_mass;
  if (greedy) {
    cut.cutoff = lowest_rank(key_of(scale.best));
    FOR_EACH_TILE (tile, s) s.tile_mass[tile] = s.tile_best()[tile] == key_of(scale.best);
  }
  Draw drawn = draw_from_cut(row, s, scale, cut);
  if (greedy) drawn.kept = {rank_of(scale.best, drawn.token), ONE};
  return drawn;
}

// Blocks that start together also finish their scans together, and leave memory idle while they
// draw. So half of the first wave starts late, by about the time that a draw takes.
DEVICE void stagger(int line, int wave) {
#if __CUDA_ARCH__ >= 700
  if (gridDim.x > wave && line < wave && 2 * line >= wave) __nanosleep(8000);
#endif
}

// `wave` is how many lines the GPU works on at a time. `ok` and `kept` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    sample(int* tokens, bool* ok, Kept* kept, Logits logits, Patches edits, Parameters parameters,
           i64 wave) {
  int line = team_line();
  Summaries s(logits.vocab);
  Column column = Settings::column_of_lane(parameters);
  clear_levels(), clear_census();
  wait_for_previous_kernel();
  if (RESIDENT > 1) stagger(line, wave);
  i64 word = column.integer_at(line);  // first, since the longest chain of steps hangs on it
  Row row = Row::open(logits, edits, line);
  Stored<4> first_tile;
  if (RESIDENT == 1 && row.address) first_tile = fetch_own_tile(row, s, s.first_tile());
  Settings f = Settings::from_words(parameters, column, word, row.vocab);
  Scale scale = Scale::at(f.temperature);
  // What is needed only after the scan waits in shared memory, and leaves it the registers.
  Workspace& w = workspace();
  if (threadIdx.x == THREADS - 1)
    w.settings = f, w.uniform = f.greedy ? 0 : f.uniform(parameters, line, 0);

  Draw drawn = {-1};
  if (row.address) {
    if (RESIDENT > 1) first_tile = fetch_own_tile(row, s, s.first_tile());  // else it would spill
    scan(row, s, scale, f.needs_row_mass(), first_tile);
    u32 best = gather_scan(s, f.filtered());
    if (w.settings.valid && best >= LOWEST_KEY && best <= HIGHEST_KEY)
      drawn = choose(row, s, scale.beside(value_of(best)), f.filtered(), f.needs_row_mass());
    drawn.kept.best_key = best;
  }
  if (threadIdx.x == 0 && team_place() == 0) {
    tokens[line] = drawn.token;
    if (ok) ok[line] = drawn.token >= 0;
    if (kept) kept[line] = drawn.kept;
  }
  if (row.address) team_reclaim();
}

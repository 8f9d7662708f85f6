// The distribution that `sample` drew from, written out. A warp takes each tile of each output.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    probs(Logits logits, const __grid_constant__ Parameters parameters, Patches edits,
          const Kept* all_kept, i64 outputs, float* out) {
  int tiles = tiles_in(logits.vocab);
  i64 job = i64(blockIdx.x) * warp_count() + warp_id();
  if (job >= outputs * tiles) return;
  Output at = logits.output(job / tiles);
  int tile = job % tiles;
  Kept kept = all_kept[at.index];
  Row row = Row::open(logits, edits, at);
  Scale scale = Scale::at(Settings::read(parameters, at, row.vocab).temperature)
                    .beside(value_of(kept.best_key));

  double share = 1;
  if (kept.total && !kept.cutoff) {
    Packs x;
    row.read(x, InTile{tile});
    float most = masked();
    u64 sum = 0;
#pragma unroll
    for (int i = 0; i < GROUP; i++)
      most = fmaxf(most, x[i / PACK][i % PACK]), sum += scale.weight(x[i / PACK][i % PACK]);
    most = value_of(warp_max(key_of(most))), sum = warp_sum(sum);
    if (sum) share = double(scale.tile_mass(tile_sum(x, scale.beside(most)), most)) / double(sum);
  }
  for (int token = tile * TILE + lane_id(); token < min((tile + 1) * TILE, row.vocab);
       token += WARP) {
    float x = kept.total ? row.logit(token) : 0;
    bool is_kept = kept.total && rank_of(x, token) >= kept.cutoff;
    out[i64(at.index) * row.vocab + token] =
        is_kept ? float(double(scale.weight(x)) * share / double(kept.total)) : 0;
  }
}

// The inverse-CDF lookup: first the tile, then the token in it.
#pragma once
#include "workspace.cuh"

struct Draw {
  int token;
  Kept kept;
};

// `tile_mass` holds the weights of the ranks from `cutoff` up, or the tiles' masses if that is 0.
DEVICE Draw draw_by_tiles(const Row& row, const Summaries& s, const Scale& scale, u64 cutoff, u64 u) {
  RunningSum<u64> tiles(s.tile_mass, s.tiles);
  u64 target = __umul64hi(u, tiles.total);
  Crossing tile = tiles.exceeds(target);
  int first = tile.index * TILE;
  u64* weights = workspace().candidates;
#pragma unroll 2
  for (int i = threadIdx.x; i < TILE; i += blockDim.x) {
    float x = row.logit(first + i);
    weights[i] = scale.weight_if(!cutoff || rank_of(x, first + i) >= cutoff, x);
  }
  __syncthreads();
  RunningSum<u64> tokens(weights, TILE);
  target -= tile.before;
  if (!cutoff) target = min(u64(double(target) * (double(tokens.total) / double(s.tile_mass[tile.index]))), tokens.total - 1);
  return {first + tokens.exceeds(target).index, {cutoff, tiles.total}};
}

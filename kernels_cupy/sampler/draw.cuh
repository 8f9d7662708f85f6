// The inverse-CDF lookup: first the tile, then the token in it.
#pragma once
#include "workspace.cuh"

struct Draw {
  int token;
  u64 cutoff, total, target;  // as in `Kept`
};

// `tile_mass` holds the weights of the ranks from `cutoff` up, or the tiles' masses if that is 0.
DEVICE Draw draw_by_tiles(const Row& row, const Summaries& s, const Scale& scale, u64 cutoff,
                          u64 u) {
  auto tiles = running_sum_of_tiles(s, s.tile_mass);
  u64 target = __umul64hi(u, tiles.total);
  Crossing tile = tiles.exceeds(target);
  int first = tile.index * TILE;
  double mass = s.tile_mass[tile.index];
  RunningSum<u64, TILE> tokens([&](int i) {
    float x = row.logit(first + i);
    return scale.weight_if(rank_of(x, first + i) >= cutoff, x);
  });
  target -= tile.before;
  if (!cutoff) target = min(u64(double(target) * (double(tokens.total) / mass)), tokens.total - 1);
  return {first + tokens.exceeds(target).index, cutoff, tiles.total};
}

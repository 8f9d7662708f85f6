// The inverse-CDF lookup: first the tile, then the token in it.
#pragma once
#include "workspace.cuh"

struct Draw {
  int token;
  u64 total;
};

// `tile_mass` holds the weights of the ranks from `cutoff` up, or the tiles' masses if that is 0.
DEVICE Draw draw(const Row& row, const Scale& scale, const u64* tile_mass, u64 cutoff, u64 u) {
  u64 total;
  Crossing tile = find_crossing(
      tiles_in(row.vocab), [&](int i) { return tile_mass[i]; }, [&](u64 sum) { return __umul64hi(u, total = sum); });
  int first = tile.index * TILE;
  u64 left = __umul64hi(u, total) - tile.before;
  auto weight = [&](int i) {
    float x = row.logit(first + i);
    return rank_of(x, first + i) >= cutoff ? scale.weight(x) : 0;
  };
  auto target = [&](u64 sum) {
    return cutoff ? left : min(u64(double(left) * (double(sum) / double(tile_mass[tile.index]))), sum - 1);
  };
  return {first + find_crossing(TILE, weight, target).index, total};
}

// The beam update, which is also the fork and the release, in six phases.
// A table goes to one heir as it is; other children are forks; a table with no heir is pruned.
// Until `judge_update` accepts, only refcounts have changed, and `settle` can change them back.
#pragma once
#include "pool_tables.cuh"

// A parent that lives on keeps its table. Otherwise its first child wins.
DEVICE i64 claim(i64 stamp, int row, bool own_parent) {
  return ticket(stamp, own_parent ? 0x7fffffff : 0x7ffffffe - row);
}

DEVICE void plan_update(const Pool& pool, const int* rows, const int* parents, int size) {
  i64 *listed = pool.listed, *heirs = pool.heirs;
  i64 stamp = pool.counters[STAMP] + 1, top = pool.counters[ARENA_TOP], wanted = 0, copies = 0;
  for (int row = threadIdx.x; row < size; row += blockDim.x) {
    listed[rows[row]] = stamp;
    if (parents[row] != NONE)
      atomicMax(heirs + parents[row], claim(stamp, row, parents[row] == rows[row]));
  }
  __syncthreads();
  for (int first = 0; first < size; first += blockDim.x) {
    int row = first + threadIdx.x, seq = row < size ? rows[row] : 0;
    int parent = row < size ? parents[row] : NONE, new_copies;
    i64 start = 0, capacity = 0, length = 0, new_entries;
    bool fork = false;
    if (parent != NONE) {
      start = pool.starts[parent];
      length = pool.lengths[parent];
      capacity = pool.capacities[parent];
      fork = (listed[parent] != stamp) | (heirs[parent] != claim(stamp, row, parent == seq));
    }
    i64 old_start = pool.starts[seq], old_length = pool.lengths[seq];
    bool pruned = heirs[seq] < ticket(stamp, 0);
    i64 full = full_blocks(pool, length);
    bool partial = fork && full * pool.block_size != length;
    if (fork) capacity = extent(full + partial);
    i64 fork_start = top + wanted + block_exclusive_sum(fork ? capacity : 0, new_entries);
    i64 copy = copies + block_exclusive_sum(int(partial), new_copies);
    if (partial) pool.tails[copy] = fork_start + full;
    if (row < size) {
      pool.row_seq[row] = seq;
      pool.new_start[row] = fork ? fork_start : start;
      pool.new_capacity[row] = capacity;
      pool.new_length[row] = length;
      pool.forked_from[row] = fork ? start : NONE;
      pool.old_start[row] = old_start;
      pool.pruned_blocks[row] = pruned ? blocks_for(pool, old_length) : 0;
    }
    wanted += new_entries, copies += new_copies;
  }
  check_room(pool, 0, wanted);
  if (threadIdx.x == 0) {
    pool.counters[STAMP] = stamp;
    pool.counters[WANTED] = wanted;
    pool.counters[COPIES] = copies;
  }
}

// Wide. Forks copy their tables and reference the full blocks; pruned tables let go of theirs.
// With `change` -1 the refcounts go back.
DEVICE void share(const Pool& pool, int size, int change) {
  int* refs = pool.refs;
  i64 stamp = pool.counters[STAMP];
  for (int row = first_row(); row < size; row += row_stride()) {
    i64 from = pool.forked_from[row], to = pool.new_start[row];
    i64 length = from == NONE ? 0 : pool.new_length[row];
    i64 old = pool.old_start[row], pruned = pool.pruned_blocks[row];
    i64 blocks = blocks_for(pool, length), full = full_blocks(pool, length);
    for (i64 i = lane_id(); i < blocks || i < pruned; i += WARP) {
      int kept = i < blocks ? pool.tables[from + i] : NONE;
      int lost = i < pruned ? pool.tables[old + i] : NONE;
      if (i < blocks) pool.tables[to + i] = kept;
      if (i >= full) kept = NONE;
      if (kept == lost) continue;  // beams share most of their blocks, and this one lives on
      if (kept != NONE) atomicAdd(refs + kept, change);
      if (lost != NONE) {
        atomicAdd(refs + lost, -change);
        atomicMax(pool.tickets + lost, ticket(stamp, row));
      }
    }
  }
}

// Wide.
DEVICE void count_dying(const Pool& pool, int size) {
  i64 stamp = pool.counters[STAMP];
  for (int row = first_row(); row < size; row += row_stride()) {
    i64 old = pool.old_start[row], pruned = pool.pruned_blocks[row], dying = 0;
    for (i64 i = lane_id(); i < pruned; i += WARP)
      dying += dies(pool, pool.tables[old + i], ticket(stamp, row));
    dying = warp_sum(dying);
    if (lane_id() == 0) pool.dying[row] = dying;
  }
}

DEVICE void judge_update(const Pool& pool, int size) {
  i64 dying = 0;
  for (int first = 0; first < size; first += blockDim.x) {
    int row = first + threadIdx.x;
    i64 total, before = block_exclusive_sum(row < size ? pool.dying[row] : 0, total);
    if (row < size) pool.dying_before[row] = dying + before;
    dying += total;
  }
  if (!check_room(pool, pool.counters[COPIES] - blank_part(dying) - keyed_part(dying), 0)) return;
  for (int row = threadIdx.x; row < size; row += blockDim.x) {
    i64 seq = pool.row_seq[row], start = pool.new_start[row];
    i64 capacity = pool.new_capacity[row], length = pool.new_length[row];
    pool.starts[seq] = start;
    pool.capacities[seq] = capacity;
    pool.lengths[seq] = length;
  }
  reserve_free_order(pool, dying);
  if (threadIdx.x == 0) pool.counters[ARENA_TOP] += pool.counters[WANTED];
}

// Wide. Walk each pruned table from its tail, and put its dying blocks in the free order.
DEVICE void settle(const Pool& pool, int size) {
  i64 stamp = pool.counters[STAMP];
  for (int row = first_row(); row < size; row += row_stride()) {
    i64 old = pool.old_start[row], left = pool.pruned_blocks[row];
    i64 walk = pool.dying[row], earlier = pool.dying_before[row];
    for (i64 done = 0; done != walk; left -= WARP) {
      int block = lane_id() < left ? pool.tables[old + left - 1 - lane_id()] : NONE;
      i64 mine = block == NONE ? 0 : dies(pool, block, ticket(stamp, row));
      i64 through_me = warp_inclusive_sum(mine);
      if (mine) put_back(pool, block, earlier, walk, done + through_me - mine);
      done += warp_broadcast(through_me, WARP - 1);
    }
  }
}

// Give forks tails of their own. KV is to be copied from SOURCES to TAKEN.
DEVICE void copy_tails(const Pool& pool) {
  i64 copies = pool.counters[COPIES];
  take(pool, copies);
  for (i64 i = threadIdx.x; i < copies; i += blockDim.x) {
    int* tail = pool.tables + pool.tails[i];
    pool.sources[i] = *tail;
    *tail = pool.taken[i];
  }
}

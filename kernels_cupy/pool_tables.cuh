// Block tables: opening, extending and repacking them.
#pragma once
#include "pool_blocks.cuh"

// A sequence is shorter than 2^32 tokens, and a 64-bit division is a long subroutine.
DEVICE i64 full_blocks(const Pool& pool, i64 tokens) { return u32(tokens) / u32(pool.block_size); }
DEVICE i64 blocks_for(const Pool& pool, i64 tokens) {
  return tokens ? full_blocks(pool, tokens - 1) + 1 : 0;
}
DEVICE i64 extent(i64 blocks) { return SMALLEST_TABLE + 2 * blocks; }

// In a wide operation, a warp takes a row.
DEVICE int first_row() { return blockIdx.x * warp_count() + warp_id(); }
DEVICE int row_stride() { return gridDim.x * warp_count(); }

// Each lane has a copy to make, and its warp helps with the long ones.
DEVICE void copy_each(int* target, i64 to, const int* source, i64 from, i64 count) {
  if (count == 1) target[to] = source[from];
  for (u32 waiting = warp_ballot(count > 1); waiting; waiting &= waiting - 1) {
    int lane = __ffs(waiting) - 1;
    i64 lane_to = warp_broadcast(to, lane), lane_from = warp_broadcast(from, lane);
    i64 lane_count = warp_broadcast(count, lane);
    for (i64 i = lane_id(); i < lane_count; i += WARP) target[lane_to + i] = source[lane_from + i];
  }
}

// Open a sequence on its cache hits, if all of its `blocks`, and `spare` more, would fit.
DEVICE void attach(const Pool& pool, const int* hits, int count, int seq, int blocks, int spare) {
  int in_use = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    in_use += hits[i] == NONE || pool.refs[hits[i]] != 0;
  i64 start = pool.counters[ARENA_TOP];
  if (!check_room(pool, i64(blocks) + spare - block_sum(in_use), extent(blocks))) return;
  reference(pool, hits, count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) pool.tables[start + i] = hits[i];
  if (threadIdx.x == 0) {
    pool.starts[seq] = start;
    pool.capacities[seq] = extent(blocks);
    pool.lengths[seq] = count * pool.block_size;
    pool.counters[ARENA_TOP] = start + extent(blocks);
  }
}

// The new extent of a table that grows to `blocks`, or 0 if it can stay.
DEVICE i64 outgrown(const Pool& pool, int seq, i64 blocks) {
  i64 capacity = pool.capacities[seq];
  return blocks > capacity || capacity == 0 ? extent(blocks) : 0;
}

// A span is its steps, whether to commit, whether rows grow unevenly, and then by how much.
enum Span { STEPS, COMMIT, UNEVEN, GROWN };

// The tokens that a row gains up to `step`.
DEVICE i64 gain(const int* counts, int size, const int* span, i64 step, int row) {
  return counts[row] + (span[UNEVEN] ? i64(span[GROWN + step * size + row]) : step);
}

DEVICE void relocate(const Pool& pool, const int* rows, const int* counts, int size,
                     const int* span) {
  i64 top = pool.counters[ARENA_TOP];
  for (int first = 0; first < size; first += blockDim.x) {
    int row = first + threadIdx.x, seq = row < size ? rows[row] : 0;
    i64 length = pool.lengths[seq], from = pool.starts[seq], total;
    i64 wanted = 0;
    if (row < size) {
      i64 end = length + gain(counts, size, span, span[STEPS] - 1, row);
      wanted = outgrown(pool, seq, blocks_for(pool, end));
    }
    i64 to = top + block_exclusive_sum(wanted, total);
    copy_each(pool.tables, to, pool.tables, from, wanted ? blocks_for(pool, length) : 0);
    if (wanted) {
      pool.starts[seq] = to;
      pool.capacities[seq] = wanted;
    }
    top += total;
  }
  if (threadIdx.x == 0) pool.counters[ARENA_TOP] = top;
}

// Add `counts`, then a token a row in each further step. Blocks go out in (step, row) order.
// Without `commit` they are only written past the ends of the tables.
DEVICE void extend(const Pool& pool, const int* rows, const int* counts, int size,
                   const int* span) {
  int steps = span[STEPS], commit = span[COMMIT];
  i64 *lengths = pool.lengths, needed = 0, wanted = 0;
  for (int row = threadIdx.x; row < size; row += blockDim.x) {
    i64 length = lengths[rows[row]];
    i64 blocks = blocks_for(pool, length + gain(counts, size, span, steps - 1, row));
    needed += blocks - blocks_for(pool, length);
    wanted += outgrown(pool, rows[row], blocks);
  }
  needed = block_sum(needed), wanted = block_sum(wanted);
  if (!check_room(pool, needed, wanted)) return;
  if (wanted) relocate(pool, rows, counts, size, span);
  take(pool, needed, commit);
  for (i64 done = 0, first = 0; done < needed; first += blockDim.x) {
    i64 step = (first + threadIdx.x) / size, row = first + threadIdx.x - step * size;
    i64 had = 0, count = 0, total;
    if (step < steps) {
      i64 length = lengths[rows[row]], after = length + gain(counts, size, span, step, row);
      had = blocks_for(pool, step ? length + gain(counts, size, span, step - 1, row) : length);
      count = blocks_for(pool, after) - had;
    }
    i64 to = pool.starts[rows[row]] + had, from = done + block_exclusive_sum(count, total);
    copy_each(pool.tables, to, pool.taken, from, count);
    done += total;
  }
  for (int row = threadIdx.x; row < size && commit; row += blockDim.x)
    lengths[rows[row]] += gain(counts, size, span, steps - 1, row);
}

// Few rows lose a block, so they take turns. The host has checked the lengths.
DEVICE void truncate_rows(const Pool& pool, const int* rows, const int* lengths, int size) {
  for (int row = 0; row < size; ++row) {
    i64 had = blocks_for(pool, pool.lengths[rows[row]]), kept = blocks_for(pool, lengths[row]);
    if (kept < had) drop(pool, pool.tables + pool.starts[rows[row]] + kept, had - kept);
  }
  report(pool, 0, 0);
  for (int row = threadIdx.x; row < size; row += blockDim.x) pool.lengths[rows[row]] = lengths[row];
}

// Make the first `behind[row]` blocks of each row null, in turn.
DEVICE void slide(const Pool& pool, const int* rows, const int* behind, int size) {
  for (int row = 0; row < size; ++row) {
    int* table = pool.tables + pool.starts[rows[row]];
    drop(pool, table, behind[row]);
    __syncthreads();
    for (int i = threadIdx.x; i < behind[row]; i += blockDim.x) table[i] = NONE;
  }
  report(pool, 0, 0);
}

// Give every table a place at the front of the other arena.
DEVICE void plan_repack(const Pool& pool) {
  i64 base = pool.counters[ARENA_END] <= pool.arena_size ? pool.arena_size : 0, top = base;
  for (i64 first = 0; first < pool.num_seqs; first += blockDim.x) {
    i64 seq = first + threadIdx.x, total;
    i64 capacity = seq < pool.num_seqs ? pool.capacities[seq] : 0;
    i64 start = top + block_exclusive_sum(capacity, total);
    if (capacity) {
      pool.old_start[seq] = pool.starts[seq];
      pool.starts[seq] = start;
    }
    top += total;
  }
  if (threadIdx.x == 0) {
    pool.counters[ARENA_TOP] = top;
    pool.counters[ARENA_END] = base + pool.arena_size;
  }
}

// Wide.
DEVICE void move_tables(const Pool& pool) {
  for (int seq = first_row(); seq < pool.num_seqs; seq += row_stride()) {
    i64 from = pool.old_start[seq], to = pool.starts[seq];
    i64 blocks = blocks_for(pool, pool.lengths[seq]);
    for (i64 i = lane_id(); i < blocks; i += WARP) pool.tables[to + i] = pool.tables[from + i];
  }
}

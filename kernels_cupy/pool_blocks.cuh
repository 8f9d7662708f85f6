// Refcounts and the free order of a block pool: the operations on lists of blocks.
// kernels_numba/pool_layout.py explains the arrays. Unless it says "wide", a function is called by
// all threads of one thread block. Blocks are handed out and put back by prefix sums; atomics only
// add and take maxima, so the order in which they land never shows.
#pragma once
#include "warp.cuh"

enum Counter {
  BLOCK_SIZE,
  BLANKS,
  CACHED,
  QUEUE_HEAD,
  QUEUE_TAIL,
  ARENA_TOP,
  STAMP,
  DETAIL,
  LISTED_BLOCKS,
  STATUS = 11,
  REFUSALS,
  ARENA_END,
  WANTED,
  COPIES,
  OLD_BLANKS,
  OLD_TAIL
};
enum Status { SHORT = -1, NEEDS_ARENA = -2, NOT_HELD = -10, FREE_BLOCK = -11 };
constexpr int NONE = -1;
constexpr int SMALLEST_TABLE = 4;

struct Pool {
  int *refs, *holds, *keyed, *places, *stack, *taken, *sources;  // the rows of `blocks`
  i64 *starts, *capacities, *lengths, *listed, *heirs;           // by sequence
  // By the row of a beam update, which they carry from one phase to the next.
  i64 *row_seq, *new_start, *new_capacity, *new_length, *forked_from;
  i64 *old_start, *pruned_blocks, *dying, *dying_before, *tails;
  i64* counters;
  int* queue;
  i64* tickets;  // for each block, the last of this operation's releases
  int* tables;   // two arenas: a repack moves the tables from one to the other
  i64 num_blocks, block_size, num_seqs, arena_size;
};

// Later operations have higher tickets, so tickets never need clearing.
DEVICE i64 ticket(i64 stamp, i64 place) { return stamp << 32 | place; }

// Two counts, of blank and of keyed blocks, that are summed as one number.
DEVICE i64 tally(bool keyed) { return keyed ? 1ll << 32 : 1; }
DEVICE i64 blank_part(i64 tallies) { return tallies & 0xffffffffll; }
DEVICE i64 keyed_part(i64 tallies) { return tallies >> 32; }

// Record the verdict, on which all threads agree. It is a barrier, and true if all is well.
DEVICE bool report(const Pool& pool, int status, i64 detail) {
  __syncthreads();
  if (threadIdx.x == 0) {
    pool.counters[STATUS] = status;
    pool.counters[DETAIL] = detail;
    if (status) pool.counters[REFUSALS] += 1;
  }
  return status == 0;
}

DEVICE bool check_room(const Pool& pool, i64 blocks, i64 table_entries) {
  i64 missing = blocks - pool.counters[BLANKS] - pool.counters[CACHED];
  bool cramped = pool.counters[ARENA_TOP] + table_entries > pool.counters[ARENA_END];
  int status = missing > 0 ? SHORT : cramped ? NEEDS_ARENA : 0;
  return report(pool, status, missing > 0 ? missing : table_entries);
}

// List the head of the free order in TAKEN. With `commit`, each gets one reference and no key.
DEVICE void take(const Pool& pool, i64 count, bool commit = true) {
  int *refs = pool.refs, *taken = pool.taken;
  i64 top = pool.counters[BLANKS], head = pool.counters[QUEUE_HEAD];
  i64 tail = pool.counters[QUEUE_TAIL], cached = pool.counters[CACHED];
  i64 blanks = count < top ? count : top;
  for (i64 i = threadIdx.x; i < blanks; i += blockDim.x) {
    int block = pool.stack[top - 1 - i];
    taken[i] = block;
    if (commit) refs[block] = 1;
  }
  for (i64 done = blanks; done < count;) {
    i64 at = head + threadIdx.x;
    int block = at < tail ? pool.queue[at] : NONE, found;
    i64 rank = done + block_exclusive_sum(int(block != NONE), found);
    bool mine = block != NONE && rank < count;
    if (mine) taken[rank] = block;
    if (mine && commit) {
      refs[block] = 1;
      pool.keyed[block] = 0;
      pool.queue[at] = NONE;
    }
    done += found;
    if (done < count) head += blockDim.x;
  }
  __syncthreads();
  if (threadIdx.x == 0 && commit) {
    pool.counters[BLANKS] = top - blanks;
    pool.counters[CACHED] = cached - (count - blanks);
    pool.counters[QUEUE_HEAD] = head;
    pool.counters[LISTED_BLOCKS] = count;
  }
}

// Add a reference to each block, which is in use or cached.
DEVICE void reference(const Pool& pool, const int* blocks, int count) {
  int revived = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (blocks[i] != NONE && atomicAdd(pool.refs + blocks[i], 1) == 0) {
      pool.queue[pool.places[blocks[i]]] = NONE;
      ++revived;
    }
  revived = block_sum(revived);
  if (threadIdx.x == 0) pool.counters[CACHED] -= revived;
}

// Make room for dying blocks: from OLD_BLANKS in the stack, and from OLD_TAIL in the queue.
DEVICE void reserve_free_order(const Pool& pool, i64 dying) {
  i64 head = pool.counters[QUEUE_HEAD], tail = pool.counters[QUEUE_TAIL];
  if (tail + keyed_part(dying) > 2 * pool.num_blocks) {  // close the gaps
    i64 kept = 0;
    for (; head < tail; head += blockDim.x) {
      int block = head + threadIdx.x < tail ? pool.queue[head + threadIdx.x] : NONE, found;
      i64 place = kept + block_exclusive_sum(int(block != NONE), found);
      if (block != NONE) {
        pool.queue[place] = block;
        pool.places[block] = place;
      }
      kept += found;
    }
    head = 0, tail = kept;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    pool.counters[OLD_BLANKS] = pool.counters[BLANKS];
    pool.counters[OLD_TAIL] = tail;
    pool.counters[BLANKS] += blank_part(dying);
    pool.counters[CACHED] += keyed_part(dying);
    pool.counters[QUEUE_HEAD] = head;
    pool.counters[QUEUE_TAIL] = tail + keyed_part(dying);
  }
}

// For one thread: the tally of a block, if the release with this ticket is the one that frees it.
DEVICE i64 dies(const Pool& pool, int block, i64 mine) {
  if (block == NONE) return 0;
  bool last = (pool.refs[block] == 0) & (pool.tickets[block] == mine);
  i64 kind = tally(pool.keyed[block]);
  return last ? kind : 0;
}

// For one thread: put a dying block in order. Its walk follows others that freed `earlier` blocks,
// and frees `walk` blocks, `before` of them before this one. The first belongs on top of the stack.
DEVICE void put_back(const Pool& pool, int block, i64 earlier, i64 walk, i64 before) {
  if (pool.keyed[block]) {
    i64 place = pool.counters[OLD_TAIL] + keyed_part(earlier + before);
    pool.queue[place] = block;
    pool.places[block] = place;
  } else {
    i64 place = pool.counters[OLD_BLANKS] + blank_part(earlier + walk - before) - 1;
    pool.stack[place] = block;
  }
}

DEVICE void key(const Pool& pool, const int* blocks, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) pool.keyed[blocks[i]] = 1;
}

DEVICE void allocate(const Pool& pool, int count) {
  if (!check_room(pool, count, 0)) return;
  take(pool, count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) pool.holds[pool.taken[i]] = 1;
}

DEVICE void hold(const Pool& pool, const int* blocks, int count) {
  int bad = NONE;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (!pool.refs[blocks[i]] && !pool.keyed[blocks[i]]) bad = blocks[i];
  bad = block_max(bad);
  if (!report(pool, bad == NONE ? 0 : FREE_BLOCK, bad)) return;
  reference(pool, blocks, count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(pool.holds + blocks[i], 1);
}

// Take a reference from each block that is not null, the last first.
DEVICE void drop(const Pool& pool, const int* blocks, int count) {
  i64 stamp = pool.counters[STAMP] + 1;
  __syncthreads();
  if (threadIdx.x == 0) pool.counters[STAMP] = stamp;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {  // i counts from the tail
    if (blocks[count - 1 - i] == NONE) continue;
    atomicAdd(pool.refs + blocks[count - 1 - i], -1);
    atomicMax(pool.tickets + blocks[count - 1 - i], ticket(stamp, i));
  }
  __syncthreads();
  i64 dying = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    dying += dies(pool, blocks[count - 1 - i], ticket(stamp, i));
  dying = block_sum(dying);
  reserve_free_order(pool, dying);
  i64 done = 0;
  for (int first = 0; first < count; first += blockDim.x) {
    int i = first + threadIdx.x;
    i64 mine = i < count ? dies(pool, blocks[count - 1 - i], ticket(stamp, i)) : 0, found;
    i64 before = done + block_exclusive_sum(mine, found);
    if (mine) put_back(pool, blocks[count - 1 - i], 0, dying, before);
    done += found;
  }
}

DEVICE void release_blocks(const Pool& pool, const int* blocks, int count) {
  int *holds = pool.holds, bad = NONE;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    if (atomicAdd(holds + blocks[i], -1) <= 0 && blocks[i] > bad) bad = blocks[i];
  bad = block_max(bad);
  if (!report(pool, bad == NONE ? 0 : NOT_HELD, bad)) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(holds + blocks[i], 1);
    return;
  }
  drop(pool, blocks, count);
}

// Make distinct cached blocks blank. They go to the head of the free order, the first first.
DEVICE void evict(const Pool& pool, const int* victims, int count) {
  i64 top = pool.counters[BLANKS];
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    pool.queue[pool.places[victims[i]]] = NONE;
    pool.keyed[victims[i]] = 0;
    pool.stack[top + count - 1 - i] = victims[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    pool.counters[BLANKS] = top + count;
    pool.counters[CACHED] -= count;
  }
}

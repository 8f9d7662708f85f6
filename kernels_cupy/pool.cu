// The block pool on a GPU. One launch carries out a whole list of commands.
#include "pool_update.cuh"

enum Operation {
  END,
  ATTACH,
  EXTEND,
  KEY,
  ALLOCATE,
  HOLD,
  RELEASE_BLOCKS,
  EVICT,
  PLAN_UPDATE,
  SHARE,
  COUNT_DYING,
  JUDGE_UPDATE,
  SETTLE,
  COPY_TAILS,
  PLAN_REPACK,
  MOVE_TABLES,
  TRUNCATE,
  SLIDE
};
constexpr int COMMAND_HEADER = 3;

// The grid is one thread block, unless the list is a single wide operation.
extern "C" __global__ void __launch_bounds__(1024) run_commands(Pool pool, const int* command) {
  wait_for_previous_kernel();
  for (; command[0] != END; command += COMMAND_HEADER + command[2]) {
    const int size = command[1], *words = command + COMMAND_HEADER, *second = words + size;
    const i64 status = pool.counters[STATUS];  // of the earlier phases of a beam update
    switch (command[0]) {
      case ATTACH: attach(pool, words, size, second[0], second[1], second[2]); break;
      case EXTEND: extend(pool, words, second, size, second + size); break;
      case TRUNCATE: truncate_rows(pool, words, second, size); break;
      case SLIDE: slide(pool, words, second, size); break;
      case KEY: key(pool, words, size); break;
      case ALLOCATE: allocate(pool, size); break;
      case HOLD: hold(pool, words, size); break;
      case RELEASE_BLOCKS: release_blocks(pool, words, size); break;
      case EVICT: evict(pool, words, size); break;
      case PLAN_UPDATE: plan_update(pool, words, second, size); break;
      case SHARE:
        if (!status) share(pool, size, 1);
        break;
      case COUNT_DYING:
        if (!status) count_dying(pool, size);
        break;
      case JUDGE_UPDATE:
        if (!status) judge_update(pool, size);
        break;
      case SETTLE:
        if (!status) settle(pool, size);
        if (status == SHORT) share(pool, size, -1);
        break;
      case COPY_TAILS:
        if (!status) copy_tails(pool);
        break;
      case PLAN_REPACK: plan_repack(pool); break;
      case MOVE_TABLES: move_tables(pool); break;
    }
    __syncthreads();
  }
}

"""The block pool on a GPU. One launch carries out a whole list of commands."""

from typing import Any

import numpy as np

from kernels_numba import pool_layout as at
from kernels_numba.gpu.pool_blocks import Pool, allocate, evict, hold, key, release_blocks
from kernels_numba.gpu.pool_tables import attach, extend, move_tables, plan_repack, slide, truncate
from kernels_numba.gpu.pool_update import (
    copy_tails,
    count_dying,
    judge_update,
    plan_update,
    settle,
    share,
)
from kernels_numba.gpu.primitives import view, wait_for_previous_kernel
from kernels_numba.gpu.runtime import cuda, device, launch_bounds


@device
def _word(command: int, index: int) -> Any:
    return np.int64(view(command, np.int32)[index])


@launch_bounds(1024)
def run_commands(pool: Pool, command: int) -> None:
    """The grid is one thread block, unless the list is a single wide operation."""
    wait_for_previous_kernel()
    while _word(command, 0) != at.END:
        operation, size = _word(command, 0), _word(command, 1)
        words = view(command + 4 * at.COMMAND_HEADER, np.int32)
        second = view(command + 4 * (at.COMMAND_HEADER + size), np.int32)
        status = view(pool.counters, np.int64)[at.STATUS]  # of the earlier phases of a beam update
        if operation == at.ATTACH:
            attach(pool, words, size, second[0], np.int64(second[1]), second[2])
        elif operation == at.EXTEND:
            span = view(command + 4 * (at.COMMAND_HEADER + 2 * size), np.int32)
            extend(pool, words, second, size, span)
        elif operation == at.TRUNCATE:
            truncate(pool, words, second, size)
        elif operation == at.SLIDE:
            slide(pool, words, second, size)
        elif operation == at.KEY:
            key(pool, words, size)
        elif operation == at.ALLOCATE:
            allocate(pool, size)
        elif operation == at.HOLD:
            hold(pool, words, size)
        elif operation == at.RELEASE_BLOCKS:
            release_blocks(pool, words, size)
        elif operation == at.EVICT:
            evict(pool, words, size)
        elif operation == at.PLAN_UPDATE:
            plan_update(pool, words, second, size)
        elif operation == at.PLAN_REPACK:
            plan_repack(pool)
        elif operation == at.MOVE_TABLES:
            move_tables(pool)
        elif status:
            if operation == at.SETTLE and status == at.SHORT:
                share(pool, size, -1)
        elif operation == at.SHARE:
            share(pool, size, 1)
        elif operation == at.COUNT_DYING:
            count_dying(pool, size)
        elif operation == at.JUDGE_UPDATE:
            judge_update(pool, size)
        elif operation == at.SETTLE:
            settle(pool, size)
        elif operation == at.COPY_TAILS:
            copy_tails(pool)
        cuda.syncthreads()
        command += 4 * (at.COMMAND_HEADER + _word(command, 2))

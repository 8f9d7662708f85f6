"""Bringing what a cluster's blocks found to its first block, with the copy engine."""

from typing import Any

import numpy as np

from kernels_numba.gpu.primitives import (
    expect_bytes,
    has_received,
    open_inbox,
    send_to_first_block,
    shared_view,
    show_to_copy_engine,
    warp_ballot,
)
from kernels_numba.gpu.runtime import device

from . import workspace as w
from .cluster import block_in_cluster, cluster_reclaim, cluster_release, cluster_size
from .variant import RESIDENT


@device
def open_workspace() -> None:
    """A kernel that may collect starts with this, and then a barrier.

    If it does not collect after all, it must reclaim.
    """
    w.clear_levels()
    w.clear_census()
    if w.thread_id() == 0:
        notes = shared_view(w.NOTES, np.int64)
        notes[w.RAW_TOTAL] = notes[w.RAW_BEST] = notes[w.CALLED] = notes[w.ROW_BEST] = 0
        # Also without a cluster. If this asked what `cluster_release` asks, ptxas would merge the
        # two branches and let the first thread arrive apart from its warp.
        if RESIDENT == 1:
            open_inbox(w.INBOX)
    cluster_release()


@device
def collect(start: int, end: int, total: int, parts: Any) -> None:
    """This block has the items from `start` to `end`, of `total`, in each of `parts`.

    A part is an offset in shared memory and the bytes of an item, which are 0 if it is not wanted.
    It can be done once in a kernel. The first block must release the others afterwards.
    """
    if cluster_size() > 1:
        show_to_copy_engine()
    w.barrier()
    if cluster_size() == 1:
        return
    cluster_reclaim()  # the inbox is open
    item_bytes = 0
    for offset, size in parts:
        item_bytes += size
        if w.thread_id() == 0 and block_in_cluster() and start < end and size:
            send_to_first_block(offset + start * size, (end - start) * size, w.INBOX)
    if block_in_cluster() == 0:
        if w.thread_id() == 0:
            expect_bytes(w.INBOX, (total - end) * item_bytes)
        while warp_ballot(has_received(w.INBOX) == 0):
            pass

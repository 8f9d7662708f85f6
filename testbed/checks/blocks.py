"""What every snapshot of any scheduler must show."""

from collections import Counter
from itertools import chain

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.scheduler import SchedulerSnapshot


def check_blocks(snapshot: SchedulerSnapshot, num_blocks: int) -> None:
    """Refcounts, tables, holds and the free blocks agree."""
    entries = chain.from_iterable(chain.from_iterable(snapshot.tables.values()))
    listed, free = Counter(entries), set(snapshot.free)
    del listed[-1]
    for block in (*listed, min(free, default=0), max(free, default=0)):
        if not 0 <= block < num_blocks:
            raise InvariantError("blocks_add_up", "the pool has no such block", block=block)
    if len(free) < len(snapshot.free):
        block, times = Counter(snapshot.free).most_common(1)[0]
        raise InvariantError("blocks_add_up", f"it is free {times} times over", block=block)
    if snapshot.refcounts is not None:
        refcounts = np.asarray(snapshot.refcounts)
        holds = np.zeros_like(refcounts) if snapshot.holds is None else np.asarray(snapshot.holds)
        wanted = holds.copy()
        wanted[list(listed)] += np.fromiter(listed.values(), wanted.dtype, len(listed))
        for block in np.flatnonzero(refcounts != wanted).tolist():
            references = f"{listed[block]} table references and {holds[block]} holds"
            detail = f"its refcount is {refcounts[block]}, with {references}"
            raise InvariantError("refcounts", detail, block=block)
        for block in free.symmetric_difference(np.flatnonzero(refcounts == 0).tolist()):
            detail = (
                f"its refcount is {refcounts[block]}, yet it is{' not' * (block not in free)} free"
            )
            raise InvariantError("blocks_add_up", detail, block=block)
    for block in free.intersection(listed):
        raise InvariantError("blocks_add_up", "it is in a table, and is free", block=block)

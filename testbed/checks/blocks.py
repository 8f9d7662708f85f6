"""What every snapshot of any scheduler must show."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from testbed.core.errors import InvariantError
from testbed.core.plan import Ints
from testbed.core.scheduler import SchedulerSnapshot


def check_blocks(snapshot: SchedulerSnapshot, num_blocks: int) -> None:
    """Refcounts, tables, holds and the free blocks agree."""
    entries = chain.from_iterable(chain.from_iterable(snapshot.tables.values()))
    listed, free = [block for block in entries if block != -1], set(snapshot.free)
    if named := [*listed, *free]:
        for block in min(named), max(named):
            if not 0 <= block < num_blocks:
                raise InvariantError("blocks_add_up", "the pool has no such block", block=block)
    if len(free) < len(snapshot.free):
        block, times = Counter(snapshot.free).most_common(1)[0]
        raise InvariantError("blocks_add_up", f"it is free {times} times over", block=block)
    if snapshot.refcounts is not None:
        refcounts = _as_list(snapshot.refcounts)
        holds = [0] * len(refcounts) if snapshot.holds is None else _as_list(snapshot.holds)
        _check_refcounts(refcounts, holds, listed, free)
    for block in free.intersection(listed):
        raise InvariantError("blocks_add_up", "it is in a table, and is free", block=block)


def _check_refcounts(
    refcounts: list[int], holds: list[int], listed: list[int], free: set[int]
) -> None:
    wanted = holds.copy()
    for block in listed:
        wanted[block] += 1
    if refcounts != wanted:
        block = next(block for block, count in enumerate(refcounts) if count != wanted[block])
        references = f"{listed.count(block)} table references and {holds[block]} holds"
        detail = f"its refcount is {refcounts[block]}, with {references}"
        raise InvariantError("refcounts", detail, block=block)
    if refcounts.count(0) != len(free) or any(map(refcounts.__getitem__, free)):
        block = min(free ^ {block for block, count in enumerate(refcounts) if not count})
        state = "free" if block in free else "not free"
        detail = f"its refcount is {refcounts[block]}, yet it is {state}"
        raise InvariantError("blocks_add_up", detail, block=block)


def _as_list(counts: Sequence[int] | Ints) -> list[int]:
    """Most pools that are checked at every step are so small that NumPy would be slower."""
    return [*counts] if isinstance(counts, Sequence) else counts.tolist()

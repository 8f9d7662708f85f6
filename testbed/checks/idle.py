"""The audit at the end of every run."""

from typing import Any

from testbed.checks.blocks import check_blocks
from testbed.core.errors import InvariantError
from testbed.core.probe import Observer
from testbed.core.scheduler import SchedulerSnapshot


class IdleAudit(Observer):
    """With nothing left to happen, every request is complete and no scheduler holds anything."""

    def on_idle(self, system: Any) -> None:
        snapshots = [engine.scheduler.snapshot() for engine in system.engines]
        for engine, snapshot in zip(system.engines, snapshots, strict=True):
            check_blocks(snapshot, sum(engine.scheduler.usage()))
            if engine.load:
                stuck = [*snapshot.running, *snapshot.waiting]
                name = system.cluster.request_id(stuck[0]) if stuck else None
                state = f"{len(snapshot.waiting)} wait and {len(snapshot.free)} blocks are free"
                detail = f"replica {engine.replica} has stopped with requests open: {state}"
                raise InvariantError("makes_progress", detail, name, snapshot=snapshot)
        if missing := system.open_requests():
            raise InvariantError("completed_once", f"{missing} sequences were never completed")
        for engine, snapshot in zip(system.engines, snapshots, strict=True):
            _check_empty(engine.replica, snapshot, sum(engine.scheduler.usage()))


def _check_empty(replica: int, snapshot: SchedulerSnapshot, num_blocks: int) -> None:
    if len(snapshot.free) < num_blocks:
        leaked = set(range(num_blocks)).difference(snapshot.free)
        detail = f"replica {replica} is idle with {len(leaked)} blocks in use"
        raise InvariantError("no_leaked_blocks", detail, block=min(leaked), snapshot=snapshot)
    queues = {"the queue": snapshot.waiting, "the batch": snapshot.running}
    if kept := [*snapshot.leftovers, *(name for name in queues if queues[name])]:
        detail = f"replica {replica} is idle, with something left in {', '.join(kept)}"
        raise InvariantError("no_state_at_idle", detail, leftovers=kept)

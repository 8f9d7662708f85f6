"""The audit at the end of every run."""

from typing import Any

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.probe import Observer
from testbed.pool import audit


class IdleAudit(Observer):
    """With nothing left to happen, every request is complete and no part holds anything."""

    def on_idle(self, system: Any) -> None:
        snapshots = [engine.pool.snapshot() for engine in system.engines]
        for engine, snapshot in zip(system.engines, snapshots, strict=True):
            audit(snapshot, engine.pool.block_size)
        front_end, cluster = system.front_end, system.cluster
        if missing := system.open_requests():
            detail = f"{front_end.asked} sequences were asked for, and {front_end.asked - missing}"
            request = next(iter(front_end.live), None)
            raise InvariantError("completed_once", f"{detail} were completed", request)
        for name in front_end.live:
            raise InvariantError("no_state_at_idle", "the front end still has its id", name)
        for jobs in cluster.groups.values():
            request = next(iter(jobs.values())).id
            raise InvariantError("no_state_at_idle", "a scheduler still has it", request)
        for transfer in cluster.handoff.open:
            raise InvariantError("no_state_at_idle", "its transfer is open", transfer.job.id)
        for engine, snapshot in zip(system.engines, snapshots, strict=True):
            scheduler = engine.scheduler
            taken = scheduler.seats - len(scheduler.free_slots)
            if taken or scheduler.queue.size or engine.load:
                detail = (
                    f"replica {engine.replica} still has {taken} slots taken, "
                    f"{scheduler.queue.size} requests queued and a load of {engine.load}"
                )
                raise InvariantError("no_state_at_idle", detail)
            if len(leaked := np.flatnonzero(snapshot.refcounts)):
                detail = f"replica {engine.replica} is idle with {len(leaked)} blocks referenced"
                raise InvariantError("no_leaked_blocks", detail, block=int(leaked[0]))

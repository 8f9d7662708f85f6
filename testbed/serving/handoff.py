"""Moves a job's KV from a prefill replica to a decode replica.

Both sides' blocks are held until the write has ended, whatever happens to the job meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from testbed.core.plan import Ints
from testbed.core.probe import Probe
from testbed.core.request import derive_seed
from testbed.engine.engine import Engine
from testbed.engine.job import Job
from testbed.sim.clock import Clock


class Link(NamedTuple):
    latency_ns: int = 0
    ns_per_token: float = 0.0
    failure_rate: float = 0.0
    seed: int = 0


@dataclass(slots=True, eq=False)
class Transfer:
    handoff: "Handoff"
    job: Job
    source: Engine
    target: Engine
    sources: Ints  # the whole table, held on the prefill side
    targets: Ints | None = None  # once reserved: the blocks that the decode side lacks, held there
    size: int = 0  # the tokens in them

    def begin(self, hit: int) -> None:
        """The decode side's scheduler has reserved the job's blocks."""
        self.handoff.begin(self, hit)


class Handoff:
    def __init__(self, clock: Clock, probe: Probe, link: Link) -> None:
        self.clock, self.probe, self.link = clock, probe, link
        self.on_failure: Callable[[Job, str], None]  # set by the cluster
        self.open: dict[Transfer, None] = {}  # in order

    def hand_over(self, job: Job, target: Engine) -> None:
        """Queue a job on the decode side. Its blocks stay on the prefill side, without a slot."""
        source = job.engine
        blocks = source.pool.table(job.slot)
        source.pool.hold(blocks)
        source.scheduler.suspend(job)
        source.load -= 1
        job.transfer = Transfer(self, job, source, target, blocks)
        self.open[job.transfer] = None
        target.receive(job)

    def begin(self, transfer: Transfer, hit: int) -> None:
        job, pool, link = transfer.job, transfer.target.pool, self.link
        transfer.size, first = len(job.known_tokens()) - 1 - hit, hit // pool.block_size
        transfer.targets = pool.table(job.slots[0])[first:]
        pool.hold(transfer.targets)
        self.probe.emit("transfer", job, (transfer.sources[first:], transfer.targets))
        duration_ns = link.latency_ns + round(link.ns_per_token * transfer.size)
        self.clock.at(self.clock.now + duration_ns, self.finish, transfer)

    def finish(self, transfer: Transfer) -> None:
        if transfer not in self.open:
            return
        job, target, targets = transfer.job, transfer.target, transfer.targets
        unlucky = derive_seed(self.link.seed, job.handle + 1) < self.link.failure_rate * 2**64
        if unlucky or "fail_transfer" in job.mishaps:
            return self._fail(transfer, "the KV transfer failed")
        assert targets is not None
        if len(targets):
            sources = transfer.sources[-len(targets) :]
            target.runner.copy_blocks(sources, targets, origin=transfer.source.runner)
        self.probe.count("transfer")
        if not job.cancelled:
            job.transferred_tokens = size = transfer.size
            tokens, slots = job.known_tokens(), np.array(job.slots, np.int32)
            target.pool.insert(slots, np.array([size], np.int32), tokens[-1 - size : -1])
            target.scheduler.start(job, tokens, len(tokens) - 1)
        self._close(transfer, copied=True)

    def abandon(self, transfer: Transfer) -> None:
        """The job has ended. A write that has begun goes on to its end."""
        if transfer.targets is None:
            self._close(transfer, copied=False)
        else:
            self.probe.count("abort_in_transfer")

    def source_died(self, engine: Engine, reason: str) -> None:
        for transfer in list(self.open):
            if transfer.source is engine and transfer in self.open:
                if transfer.targets is not None:
                    self.probe.count("prefill_died_in_transfer")
                self._fail(transfer, reason)

    def _fail(self, transfer: Transfer, reason: str) -> None:
        self.probe.count("transfer_failed")
        self._close(transfer, copied=False)
        self.on_failure(transfer.job, reason)

    def _close(self, transfer: Transfer, copied: bool) -> None:
        del self.open[transfer]
        transfer.job.transfer = None
        self.probe.emit("transfer_end", transfer.job, copied)
        transfer.source.pool.release_blocks(transfer.sources)
        transfer.source.wake()
        if transfer.targets is not None:
            transfer.target.pool.release_blocks(transfer.targets)
            transfer.target.wake()

"""What must hold of every step of any engine: its limits, its blocks, and that it gets on."""

from collections import Counter

from testbed.checks.blocks import check_blocks
from testbed.checks.ledger import Ledger, Step
from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import PREFILL, Transfer
from testbed.core.scheduler import SchedulerSnapshot


class StepChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._barren: Counter[int] = Counter()  # steps without a new token, by replica
        self._searched: Counter[int] = Counter()  # steps, by handle
        self._dead: set[int] = set()
        self._loads: dict[Transfer, int] = {}  # those under way, with their replicas
        self._late: set[Transfer] = set()
        self._handoffs: dict[int, events.HandedOver] = {}  # by handle

    def on_replica_died(self, event: events.ReplicaDied) -> None:
        self._dead.add(event.replica)

    def on_handed_over(self, event: events.HandedOver) -> None:
        self._handoffs[event.handoff.handle] = event

    def on_transfer_started(self, event: events.TransferStarted) -> None:
        if event.transfer.direction == "load":
            self._loads[event.transfer] = event.replica
            life = self.ledger.lives.get(event.transfer.handle)
            if life and life.aborted:  # the source may have let go before, and then it fails
                self._late.add(event.transfer)

    def on_transfer_ended(self, event: events.TransferEnded) -> None:
        transfer = event.transfer
        if transfer not in self._loads:
            return
        source = self._handoffs[transfer.handle].replica if transfer.tier == PREFILL else None
        if event.ok and source in self._dead:
            detail = f"got its KV from replica {source}, which is dead"
            raise self.ledger.lives[transfer.handle].broke("dead_replicas_do_nothing", detail)
        for replica in {event.replica, event.replica if source is None else source} - self._dead:
            self._check_held(replica, self.ledger.snapshot(replica))
        del self._loads[transfer]

    def _check_held(self, replica: int, snapshot: SchedulerSnapshot) -> None:
        for transfer, target in self._loads.items():
            blocks = transfer.blocks.tolist() if target == replica else []
            has_source = transfer.tier == PREFILL and transfer not in self._late
            if has_source and self._handoffs[transfer.handle].replica == replica:
                tables = self._handoffs[transfer.handle].handoff.tables
                groups = [0] * len(transfer.blocks) if transfer.groups is None else transfer.groups
                blocks = [tables[g][at] for g, at in zip(groups, transfer.tier_blocks, strict=True)]
            for block in set(snapshot.free).intersection(blocks):
                detail = "has a load under way, and a block of it is free"
                life = self.ledger.life(transfer.handle)
                raise life.broke("held_until_transfer_ends", detail, int(block))

    def on_planned(self, event: events.Planned) -> None:
        # Another engine may need steps to let go of the requests that were aborted as it died,
        # or hand over late a step that it had planned for one that has since finished.
        lives = map(self.ledger.life, event.plan.handles.tolist())
        if event.replica in self._dead and (
            self.ledger.builtin or not all(life.aborted or life.finished for life in lives)
        ):
            raise InvariantError("dead_replicas_do_nothing", f"replica {event.replica} took a step")

    def on_step(self, step: Step) -> None:
        limits = self.ledger.side(step.replica).scheduler
        sequences = len(step.rows) + len(step.forks)
        tokens = sum(row.end - row.start for row in step.rows)
        if sequences > limits.max_num_seqs or tokens > limits.max_num_batched_tokens:
            detail = f"the step has {sequences} sequences and {tokens} tokens"
            raise InvariantError("step_within_limits", detail, sequences=sequences, tokens=tokens)
        check_blocks(step.snapshot, step.plan.tables.num_blocks)
        self._check_held(step.replica, step.snapshot)
        free = set(step.snapshot.free)
        for row in step.rows:
            for group, table in enumerate(row.tables if not row.life.finished else ()):
                for block in free.intersection(table[row.start // self.ledger.block_size(group) :]):
                    raise row.life.broke("steps_write_own_blocks", "writes a free block", block)
        self._barren[step.replica] += 1
        if self._barren[step.replica] % 50 == 0:
            self._check_progress(step)

    def _check_progress(self, step: Step) -> None:
        """Even at a token a step, and with every beam computed again, some prefill would end."""
        lives = self.ledger.lives.values()
        open_ = [life for life in lives if life.replica == step.replica and not life.finished]
        work = sum(
            (source.prompt_len + source.max_tokens) * (source.options.beam_width or 1)
            for source in (life.request.source for life in open_)
        )
        if (steps := self._barren[step.replica]) > 3 * work:
            name = open_[0].request.source.id if open_ else None
            detail = f"{steps} steps gave no new token"
            raise InvariantError("makes_progress", detail, name, snapshot=step.snapshot)

    def on_reported(self, event: events.Reported | events.Updated) -> None:
        outputs = event.outputs
        for handle in outputs.searched:
            self._searched[handle] += 1
        emitted = outputs.tokens is not None and max(outputs.tokens.flat, default=-1) >= 0
        if emitted or outputs.searched or outputs.finished:
            self._barren[event.replica] = 0
        handles = [] if outputs.handles is None else outputs.handles.tolist()
        for handle in (*handles, *outputs.searched):
            life = self.ledger.life(handle)
            if len(life.emitted) + self._searched[handle] > (most := life.request.max_tokens):
                raise life.broke("stops_as_alone", f"was given more than its {most} tokens")

    on_updated = on_reported

"""What the checkers know of each request and step, gathered from events alone."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import Finished
from testbed.core.plan import FAILED
from testbed.core.pool import blocks_for
from testbed.core.request import EngineRequest
from testbed.core.scheduler import SchedulerSnapshot
from testbed.core.step import RUNNING, ModelOutput, StepPlan
from testbed.scenario.schema import Scenario
from testbed.sim.kinds import kv_groups


@dataclass(eq=False)
class Life:
    """One `EngineRequest`, from the start of its attempt."""

    request: EngineRequest
    attempt: int
    replica: int = -1
    sampled: list[int] = field(default_factory=list)  # by the runner, at each output position
    emitted: list[int] = field(default_factory=list)  # by the scheduler
    most_at_once: int = 1  # tokens in one output
    finished: Finished | None = None
    aborted: bool = False

    @property
    def name(self) -> str:
        request = self.request
        several = request.source.options.n > 1 and not request.beams
        return f"{request.source.id}_{request.sample}" if several else request.source.id

    def broke(
        self, invariant: str, detail: str, block: int | None = None, **facts: Any
    ) -> InvariantError:
        name, handle = self.request.source.id, self.request.handle
        return InvariantError(
            invariant, f"{self.name} {detail}", name, block, handle=handle, **facts
        )


@dataclass
class _Slot:
    """What a worker has to remember of a sequence."""

    life: Life
    tokens: list[int]
    computed: int
    ended: bool = False


class Row(NamedTuple):
    life: Life
    slot: int
    start: int
    end: int  # past its last draft
    drafts: int
    tokens: list[int]  # the prompt and the output, with what this step sampled
    sampled: list[int]
    computed: int  # once rejected drafts are left out
    tables: list[list[int]]  # by KV group, up to `end`
    unwanted: bool  # its sequence ended in an earlier step, which was in flight as it was planned


class Step(NamedTuple):
    """An executed plan as values that stay good, and the scheduler's state just after it."""

    replica: int
    plan: StepPlan
    output: ModelOutput
    rows: list[Row]
    forks: list[tuple[Life, Life]]  # (child, parent)
    snapshot: SchedulerSnapshot


class Ledger:
    def __init__(
        self,
        scenario: Scenario,
        now: Callable[[], int],
        snapshot: Callable[[int], SchedulerSnapshot],
    ) -> None:
        self.scenario, self.now, self.snapshot = scenario, now, snapshot
        # By replica, for an engine with margins of its own: whether it may refuse a request.
        self.may_refuse: dict[int, Callable[[EngineRequest], bool]] = {}
        self.builtin = scenario.engine.kind == "builtin"
        self.groups = kv_groups(scenario)
        self.draft_tokens = scenario.speculative.draft_tokens if scenario.speculative else 0
        self.lives: dict[int, Life] = {}  # by handle
        self.in_flight: dict[int, deque[Step]] = defaultdict(deque)  # by replica
        self._slots: dict[int, dict[int, _Slot]] = defaultdict(dict)
        self._prefill_side = scenario.on_prefill_side() if scenario.replicas.prefill else scenario

    def side(self, replica: int) -> Scenario:
        """The scenario as a replica sees it."""
        return self.scenario if replica < self.scenario.replicas.count else self._prefill_side

    def block_size(self, group: int) -> int:
        return self.groups[group].block_size or self.scenario.pool.block_size

    def first_read(self, row: Row, group: int) -> int:
        window = self.groups[group].window
        return max(row.start - window + 1, 0) if window else 0

    def touched(self, row: Row) -> set[int]:
        """The blocks that a row reads or writes."""
        return {
            block
            for group, table in enumerate(row.tables)
            for block in table[self.first_read(row, group) // self.block_size(group) :]
        }

    def may_not_fit(self, life: Life, output_tokens: int) -> bool:
        """Whether the whole pool may be too small for a request with that much output."""
        if life.replica in self.may_refuse:
            return self.may_refuse[life.replica](life.request)
        request, pool = life.request.source, self.side(life.replica).pool
        tokens, spare = request.prompt_len + output_tokens, 0
        if not self.builtin:  # it may ask for room up front, and keep some back
            tokens, spare = request.prompt_len + request.max_tokens + self.draft_tokens, 2
        blocks = blocks_for(tokens, pool.block_size) + spare
        return blocks * len(self.scenario.model.kv_groups) > pool.num_blocks

    def life(self, handle: int) -> Life:
        if handle not in self.lives:
            raise InvariantError("completed_once", f"no request has the handle {handle}")
        return self.lives[handle]

    def owner(self, replica: int, slot: int) -> Life | None:
        """The last that had a row in a slot."""
        state = self._slots[replica].get(slot)
        return state.life if state else None

    def on_attempt_started(self, event: events.AttemptStarted) -> None:
        self.lives |= {request.handle: Life(request, event.attempt) for request in event.requests}

    def on_chunk(self, event: events.Chunk | events.Result) -> None:
        """A call that is refused at the door has had no attempt."""
        self.lives.setdefault(event.request.handle, Life(event.request, 0))

    on_result = on_chunk

    def on_added(self, event: events.Added) -> None:
        for request in event.requests:
            self.lives[request.handle].replica = event.replica

    def on_aborted(self, event: events.Aborted) -> None:
        for handle in event.handles:
            self.lives[handle].aborted = True

    def on_updated(self, event: events.Updated) -> None:
        self.in_flight[event.replica].popleft()
        self.on_reported(event)

    def on_reported(self, event: events.Reported | events.Updated) -> None:
        outputs = event.outputs
        if outputs.handles is not None and outputs.tokens is not None:
            columns = zip(outputs.handles.tolist(), outputs.tokens.T.tolist(), strict=True)
            for handle, column in columns:
                if tokens := [token for token in column if token >= 0]:
                    self._emit(self.life(handle), tokens)
        for finished in outputs.finished:
            if (life := self.life(finished.handle)).finished:
                raise life.broke("completed_once", "was finished twice by its scheduler")
            life.finished = finished

    def _emit(self, life: Life, tokens: list[int]) -> None:
        if life.finished:
            raise life.broke("completed_once", f"got the tokens {tokens} after it had finished")
        life.emitted += tokens
        life.most_at_once = max(life.most_at_once, len(tokens))
        if life.emitted != life.sampled[: len(life.emitted)]:
            detail = f"sampled {life.sampled[-8:]}, but the scheduler gave {life.emitted[-8:]}"
            raise life.broke("emitted_equals_sampled", detail)

    def step(self, event: events.Scheduled) -> Step:
        """Follow a plan as a worker does."""
        replica, plan, output = event.replica, event.plan, event.output
        slots = self._slots[replica]
        for update in plan.beam_updates:
            parents = [slots[parent] for parent in update.parents.tolist()]
            moves = zip(update.slots.tolist(), parents, update.tokens.tolist(), strict=True)
            for slot, parent, token in moves:
                slots[slot] = _Slot(parent.life, [*parent.tokens, token], parent.computed)
        for new in plan.new:
            slots[new.slot] = _Slot(self.life(new.handle), new.tokens.tolist(), new.computed)
        columns = output.tokens.T.tolist()
        drafts = [0] * len(plan.slots) if plan.drafts is None else plan.drafts.tolist()
        parts = plan.slots.tolist(), plan.computed.tolist(), plan.counts.tolist(), drafts
        rows = [
            self._row(plan, slots, *row, columns[at], output.finish[at] != RUNNING)
            for at, row in enumerate(zip(*parts, strict=True))
        ]
        for (child, _), column in zip(plan.forks, columns[len(rows) :], strict=True):
            self._take(slots[child], column)
        forks = [(slots[child].life, slots[parent].life) for child, parent in plan.forks]
        step = Step(replica, plan, output, rows, forks, self.snapshot(replica))
        self.in_flight[replica].append(step)
        return step

    def _row(
        self,
        plan: StepPlan,
        slots: dict[int, _Slot],
        slot: int,
        start: int,
        count: int,
        drafts: int,
        column: list[int],
        ends: bool,
    ) -> Row:
        state = slots[slot]
        if self.draft_tokens:  # a plan cannot know how many drafts in flight will be rejected
            start = min(start, state.computed)
        end, known, unwanted = start + count, len(state.tokens), state.ended
        verifies_the_last = end - drafts == known and count > drafts
        if not (unwanted or (verifies_the_last if drafts else start < end <= known)):
            row = f"{count} from {start} on, {drafts} of them drafts"
            raise state.life.broke(
                "row_fits_tokens", f"has {known} tokens, and is to compute {row}"
            )
        sampled = self._take(state, column)
        state.computed = min(end, known + max(len(sampled) - 1, 0))
        state.ended = unwanted or ends or FAILED in column
        tables, first = [], slot * len(self.groups)
        for group in range(len(self.groups)):
            at = int(plan.tables.starts[first + group])
            tables.append(
                plan.tables.tables[at : at + blocks_for(end, self.block_size(group))].tolist()
            )
        tokens = state.tokens, sampled, state.computed
        return Row(state.life, slot, start, end, drafts, *tokens, tables, unwanted)

    def _take(self, state: _Slot, column: list[int]) -> list[int]:
        if sampled := [token for token in column if token >= 0]:
            at = len(state.tokens) - state.life.request.source.prompt_len
            state.life.sampled[at : at + len(sampled)] = sampled
            state.tokens += sampled
        return sampled

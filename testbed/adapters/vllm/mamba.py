"""The state blocks of Mamba groups, moved as vLLM's model runner moves them.

A block holds one state, that of a whole prefix. Our model has attention only, so the states are
kept here: they change no token, and a row that starts from the wrong one breaks an invariant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput

from testbed.adapters.vllm.connectors import TierJob
from testbed.core.errors import InvariantError


class State(NamedTuple):
    group: int
    salt: str | None
    prefix: tuple[int, ...]


@dataclass(slots=True)
class _Row:
    handle: int
    salt: str | None
    tokens: list[int]
    computed: int
    tables: dict[int, list[int]]  # by group; they only grow, as the worker's do
    column: int  # of the running state
    offset: int = 0  # from there to the state after the last accepted draft

    def state(self, group: int, length: int) -> State:
        return State(group, self.salt, tuple(self.tokens[:length]))


class MambaStates:
    def __init__(self, groups: Sequence[int], block_size: int, prefix_caching: bool) -> None:
        self._groups, self._block_size, self._caching = groups, block_size, prefix_caching
        self.device: dict[int, State | None] = {}  # by vLLM's block number
        self._host: dict[int, State | None] = {}
        self._rows: dict[str, _Row] = {}
        self.salts: dict[str, str | None] = {}  # of each request, which no step tells a worker

    def run(self, scheduled: SchedulerOutput, sampled: Sequence[list[int]]) -> None:
        """Carry out one step, given the tokens that each of its rows sampled."""
        self._update_rows(scheduled)
        for block in scheduled.new_block_ids_to_zero or ():
            self.device.pop(block, None)
        for copy in scheduled.kv_cache_block_copies or ():
            self.device[copy.dst_block_id] = self.device.get(copy.src_block_id)
        counts = scheduled.num_scheduled_tokens
        for request_id in counts:  # unlike KV, a state cannot be read in the step that writes it
            self._read(self._rows[request_id])
        for (request_id, count), tokens in zip(counts.items(), sampled, strict=True):
            drafts = len(scheduled.scheduled_spec_decode_tokens.get(request_id, ()))
            self._write(self._rows[request_id], count, drafts, tokens)

    def copy(self, job: TierJob, ok: bool) -> None:
        for move in job.moves:
            if job.is_load:
                self.device[move.block] = self._host.get(move.tier_block) if ok else None
            elif ok:
                self._host[move.tier_block] = self.device.get(move.block)

    def _update_rows(self, scheduled: SchedulerOutput) -> None:
        for request_id in (*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())):
            self._rows.pop(request_id, None)
        for request_id in scheduled.finished_req_ids:
            del self.salts[request_id]
        for new in scheduled.scheduled_new_reqs:
            computed = new.num_computed_tokens
            self._rows[new.req_id] = _Row(
                int(new.req_id),
                self.salts[new.req_id],
                list(new.prefill_token_ids),
                computed,
                {group: list(new.block_ids[group]) for group in self._groups},
                self._column(computed),
            )
        cached = scheduled.scheduled_cached_reqs
        for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for group in self._groups if blocks else ():
                self._rows[request_id].tables[group] += blocks[group]

    def _column(self, length: int) -> int:
        return (length - 1) // self._block_size if self._caching else 0

    def _read(self, row: _Row) -> None:
        for group in self._groups if row.computed else ():
            block = self._block(row, group, row.column + row.offset)
            self._require(
                block,
                row.state(group, row.computed),
                "kv_matches_tokens",
                "a row resumes from",
                handle=row.handle,
                start=row.computed,
            )

    def check_cached(self, block: int, named: State) -> None:
        self._require(block, named, "cached_block_holds_its_key", "the cache names")

    def _require(self, block: int, state: State, invariant: str, use: str, **facts: Any) -> None:
        if (found := self.device.get(block)) == state:
            return
        holds = "none" if found is None else f"another, after {len(found.prefix)}"
        raise InvariantError(
            invariant,
            f"{use} the Mamba state after {len(state.prefix)} tokens, and its block holds {holds}",
            block=block - 1,
            group="mamba",
            position=len(state.prefix) - 1,
            found="unwritten" if found is None else "other",
            **facts,
        )

    def _write(self, row: _Row, count: int, drafts: int, sampled: list[int]) -> None:
        before_drafts = row.computed + count - drafts
        row.column, row.offset = self._column(row.computed + count), max(len(sampled) - 1, 0)
        row.tokens += sampled
        row.computed = before_drafts + row.offset
        # When accepted drafts cross the end of a block, that block gets the state at its end.
        boundary = row.computed - row.computed % self._block_size
        for group in self._groups:
            for place in range(drafts + 1):
                state = row.state(group, before_drafts + place) if place <= row.offset else None
                self.device[self._block(row, group, row.column + place)] = state
            if self._caching and boundary >= before_drafts:
                block = self._block(row, group, self._column(boundary))
                self.device[block] = row.state(group, boundary)

    def _block(self, row: _Row, group: int, column: int) -> int:
        table = row.tables[group]
        if column >= len(table) or not table[column]:
            raise InvariantError(
                "kv_matches_tokens",
                f"a row at position {row.computed} has no Mamba block in column {column}",
                handle=row.handle,
                group="mamba",
                position=row.computed,
                start=row.computed,
                found="no block",
            )
        return table[column]

"""In place of vLLM's model runner: turns its `SchedulerOutput` into our plan, and back."""

from collections.abc import Mapping, Sequence

import numpy as np
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from testbed.adapters.vllm.groups import Groups, our_blocks
from testbed.core.errors import InvariantError
from testbed.core.plan import FAILED
from testbed.core.request import EngineRequest
from testbed.core.step import ModelOutput, NewRequest, StepPlan
from testbed.runners import HostTables
from testbed.sim.kinds import Replica


class Worker:
    """Like vLLM's, it knows only what the scheduler sends: tables grow and are never trimmed."""

    def __init__(self, replica: Replica, groups: Groups, num_slots: int) -> None:
        pool = replica.scenario.pool
        self._groups = groups
        self._tables = HostTables(
            pool.num_blocks, pool.block_size, len(groups.attention), num_slots
        )
        self.slots: dict[str, int] = {}
        self._free_slots = list(range(num_slots))[::-1]

    def plan(self, scheduled: SchedulerOutput, requests: Mapping[str, EngineRequest]) -> StepPlan:
        gone = scheduled.finished_req_ids | (scheduled.preempted_req_ids or set())
        self._free_slots += sorted(self.slots.pop(name) for name in gone if name in self.slots)
        new = [self._open(data, requests[data.req_id]) for data in scheduled.scheduled_new_reqs]
        computed = {data.req_id: data.num_computed_tokens for data in scheduled.scheduled_new_reqs}
        cached = scheduled.scheduled_cached_reqs
        for name, position, blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            if name not in self.slots:
                raise InvariantError(
                    "row_fits_tokens", "vLLM continues a row that its worker has dropped"
                )
            computed[name] = position
            for ours, group in enumerate(self._groups.attention) if blocks else ():
                if blocks[group]:
                    self._tables.append(self.slots[name], ours, our_blocks(blocks[group]))

        counts = scheduled.num_scheduled_tokens
        plan = StepPlan(
            np.array([self.slots[name] for name in counts], np.int32),
            np.array([computed[name] for name in counts], np.int32),
            np.array(list(counts.values()), np.int32),
            self._tables,
            new=new,
            handles=np.array([requests[name].handle for name in counts], np.int64),
        )
        if drafts := scheduled.scheduled_spec_decode_tokens:
            plan.drafts = np.array([len(drafts.get(name, ())) for name in counts], np.int32)
            plan.wrong_drafts = [row.slot for row in new]  # their drafts are only padding
        if copies := scheduled.kv_cache_block_copies:
            pairs = [block for copy in copies for block in (copy.src_block_id, copy.dst_block_id)]
            plan.copies = [our_blocks(pairs).reshape(-1, 2)]
        return plan

    def _open(self, data: NewRequestData, request: EngineRequest) -> NewRequest:
        if data.req_id not in self.slots:
            if not self._free_slots:
                raise InvariantError(
                    "step_within_limits", "vLLM's worker has more rows than max_num_seqs"
                )
            self.slots[data.req_id] = self._free_slots.pop()
        slot = self.slots[data.req_id]
        for ours, group in enumerate(self._groups.attention):
            self._tables.set(slot, ours, our_blocks(data.block_ids[group]))
        return NewRequest(
            slot,
            np.array(data.prefill_token_ids, np.int32),
            data.prompt_len,
            data.prompt_len + request.max_tokens,
            data.num_computed_tokens,
            request.sampling,
            request.seed,
            request.handle,
        )


def sampled_tokens(output: ModelOutput) -> list[list[int]]:
    """By row: the accepted drafts and one token more, or none within a prompt."""
    return [[token for token in column if token >= 0] for column in output.tokens.T.tolist()]


def failed_rows(names: Sequence[str], output: ModelOutput) -> dict[str, int]:
    """Those that the sampler failed, with how many tokens each got before that."""
    rows = zip(names, output.tokens.T.tolist(), strict=True)
    return {name: tokens.index(FAILED) for name, tokens in rows if FAILED in tokens}


def proposed_drafts(scheduled: SchedulerOutput, output: ModelOutput) -> DraftTokenIds | None:
    """The runner keeps the drafts, and vLLM's scheduler only counts them."""
    if output.next_drafts is None or scheduled.skip_drafts:
        return None
    counts = np.minimum(output.next_drafts, scheduled.num_spec_tokens_to_schedule).tolist()
    return DraftTokenIds(list(scheduled.num_scheduled_tokens), [[0] * count for count in counts])

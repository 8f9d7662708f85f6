"""The worker's side of vLLM's KV connector, whose jobs become the simulation's transfers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.kv_offload.base import TransferResult
from vllm.v1.outputs import KVConnectorOutput

from testbed.adapters.vllm.connectors import (
    BlockMove,
    HandoffConnector,
    PromptLoad,
    TierJob,
    TierWorker,
    tier_loads,
)
from testbed.adapters.vllm.executor import TOKEN_BYTES, SimulatedExecutor, Step
from testbed.adapters.vllm.groups import Groups, our_blocks
from testbed.core.errors import InvariantError
from testbed.core.outputs import PREFILL, Transfer
from testbed.scenario.schema import Scenario

_MOST_EMPTY_LOADS = 8


@dataclass(slots=True)
class _Held:
    """A transfer that the GPU's streams would not yet let start."""

    transfer: Transfer
    after_step: int
    after_jobs: Sequence[int] = ()


class Transfers:
    """Calls the connector in the order of vLLM's model runner, and orders copies as a GPU does.

    A copy to or from the CPU waits for the steps that were launched before it. A load from a
    prefill replica waits for no step, since the network card writes it.
    """

    def __init__(self, executor: SimulatedExecutor, scenario: Scenario, groups: Groups) -> None:
        config = executor.kv_cache_config
        self._groups, self._block_size = groups, scenario.pool.block_size
        self._one_full_group = scenario.model.kv_groups == ["full"]
        self._connector = KVConnectorFactory.create_connector(
            executor.vllm_config, KVConnectorRole.WORKER, config
        )
        self._handoff: HandoffConnector | None = None
        self._tier: TierWorker | None = None
        for part in getattr(self._connector, "sub_connectors", [self._connector]):
            if isinstance(part, HandoffConnector):
                self._handoff = part
                continue
            # It takes addresses in this memory, and nobody touches the memory itself.
            shape = (config.num_blocks, self._block_size * TOKEN_BYTES)
            memory = torch.empty(shape, dtype=torch.int8)
            layers = (name for group in config.kv_cache_groups for name in group.layer_names)
            part.register_kv_caches(dict.fromkeys(layers, memory))
            self._tier, self._tier_name = part.connector_worker.worker, scenario.pool.tiers[0].name
        self._jobs: dict[int, Transfer] = {}  # those of the tier that have not ended
        self._synchronous: set[int] = set()  # the loads that the latest step waits for
        self._held: list[_Held] = []
        self._ended_steps = self._last_waiting_step = self._prompt_loads = self._empty_loads = 0
        self.prompts_held = 0  # on a prefill replica, until the decode side has read them

    @property
    def busy(self) -> bool:
        """Whether the scheduler has news to come."""
        return bool(self._jobs or self._prompt_loads or self.prompts_held)

    @property
    def step_is_loading(self) -> bool:
        return not self._synchronous.isdisjoint(self._jobs)

    def launch(self, step: Step) -> list[Transfer]:
        """Give the connector a step's metadata. Returns the transfers that the step waits for."""
        connector, metadata = self._connector, step.scheduled.kv_connector_metadata
        connector.handle_preemptions(metadata)
        flushed = self._take_tier_jobs(step, metadata, [])
        connector.bind_connector_metadata(metadata)
        connector.start_load_kv(None)
        loading = self._take_tier_jobs(step, metadata, flushed)
        if loading and not step.scheduled.has_sync_kv_loads:
            detail = "a step needs a load, which its worker is told to start only after it"
            raise InvariantError("kv_matches_tokens", detail)
        self._synchronous, awaited = set(loading), flushed + loading
        connector.wait_for_save()
        connector.clear_connector_metadata()
        if awaited:  # the worker's thread blocks, and starts nothing else meanwhile
            self._last_waiting_step = step.number
        if self._handoff:
            loads, self._handoff.submitted = self._handoff.submitted, []
            self._prompt_loads += len(loads)
            self._held += [_Held(self._prompt_load(x), self._last_waiting_step) for x in loads]
        return [self._jobs[job_id] for job_id in awaited]

    def startable(self) -> list[Transfer]:
        """The transfers that may start now. Each is returned once."""
        if not self._held:
            return []
        ready, held, self._held = [], self._held, []
        for entry in held:
            waits = any(job_id in self._jobs for job_id in entry.after_jobs)
            if waits or entry.after_step > self._ended_steps:
                self._held.append(entry)
            else:
                ready.append(entry.transfer)
        return ready

    def transfer_done(self, transfer: Transfer, ok: bool) -> None:
        job = transfer.native
        if isinstance(job, TierJob):
            assert self._tier is not None
            del self._jobs[job.job_id]
            self._tier.finished.append(TransferResult(job.job_id, ok))
        else:
            assert self._handoff is not None and isinstance(job, PromptLoad)
            self._prompt_loads -= 1
            self._handoff.results.finished_recving.add(job.request_id)
            if ok:
                return
            self._handoff.results.failed_recving.add(job.request_id)
            if self._one_full_group:  # only then does NIXL name the blocks as well
                self._handoff.failed_blocks.update((transfer.blocks + 1).tolist())

    def prompt_sent(self, request_id: str) -> None:
        assert self._handoff is not None
        self.prompts_held -= 1
        self._handoff.results.finished_sending.add(request_id)

    def finish(self, step: Step) -> KVConnectorOutput | None:
        """What the connector has to report as a step ends."""
        self._ended_steps = step.number
        results = self._connector.get_transfer_results(step.scheduled.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=self._connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=self._connector.build_connector_worker_meta(),
        )
        return None if output.is_empty() else output

    def _take_tier_jobs(self, step: Step, metadata: Any, after: list[int]) -> list[int]:
        """Hold the jobs that have just been submitted, and return those that are waited for."""
        tier = self._tier
        if tier is None or not (tier.submitted or tier.awaited):
            return []
        loads = tier_loads(metadata)
        for job in tier.submitted:
            handle = int(loads[job.job_id].req_id) if job.is_load else -1
            self._jobs[job.job_id] = transfer = self._tier_transfer(job, handle)
            after_forward = job.is_load and job.job_id not in tier.awaited
            self._held.append(_Held(transfer, step.number - (not after_forward), after))
        awaited = sorted(tier.awaited & self._jobs.keys())
        tier.submitted, tier.awaited = [], set()
        return awaited

    def _tier_transfer(self, job: TierJob, handle: int) -> Transfer:
        if job.is_load and not job.moves:  # that may take no time, and so could hang the run
            self._empty_loads += 1
            if self._empty_loads > _MOST_EMPTY_LOADS:
                detail = "vLLM loads no blocks, again and again"
                raise InvariantError("makes_progress", detail, handle=handle, empty_load=True)
        elif job.is_load:
            self._empty_loads = 0
        places = {move.place for move in job.moves}
        start = min(places, default=0) * self._block_size
        end = start + len(places) * self._block_size
        return self._transfer(handle, self._tier_name, job.moves, start, end, job)

    def _prompt_load(self, load: PromptLoad) -> Transfer:
        places = range(load.start // self._block_size, -(-load.end // self._block_size))
        moves = [
            BlockMove(group, place, table[place], place)
            for group, table in enumerate(load.tables)
            for place in places
            if table[place]
        ]
        return self._transfer(int(load.request_id), PREFILL, moves, load.start, load.end, load)

    def _transfer(
        self,
        handle: int,
        tier: str,
        moves: list[BlockMove],
        start: int,
        end: int,
        job: TierJob | PromptLoad,
    ) -> Transfer:
        ours = self._groups.ours
        tokens = len(moves) * self._block_size if len(ours) > 1 or self._groups.mamba else None
        moves = [move for move in moves if move.group in ours]
        return Transfer(
            handle,
            "store" if isinstance(job, TierJob) and not job.is_load else "load",
            tier,
            our_blocks([move.block for move in moves]),
            np.array([move.tier_block for move in moves], np.int32),
            start,
            end,
            np.array([ours[move.group] for move in moves], np.int32),
            job,
            tokens,
        )

"""vLLM's engine core behind our scheduler interface."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import vllm
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from testbed.adapters.vllm.config import start_core
from testbed.adapters.vllm.connectors import TierJob
from testbed.adapters.vllm.executor import Step, StepLoop
from testbed.adapters.vllm.groups import Groups, our_blocks
from testbed.adapters.vllm.inspection import Inspector, Usage, waiting_requests
from testbed.adapters.vllm.mamba import MambaStates
from testbed.adapters.vllm.requests import Requests
from testbed.adapters.vllm.stalls import stall
from testbed.adapters.vllm.step_rules import StepRules
from testbed.adapters.vllm.transfers import Transfers
from testbed.adapters.vllm.worker import Worker, failed_rows, proposed_drafts, sampled_tokens
from testbed.core.errors import InputError, InvariantError
from testbed.core.outputs import EngineOutputs, Finished, Handoff, Transfer
from testbed.core.request import EngineRequest
from testbed.core.scheduler import Scheduler, SchedulerSnapshot
from testbed.core.step import ModelOutput, NewRequest, StepPlan
from testbed.sim.kinds import Replica

# While requests wait for a transfer, vLLM spins on empty steps. After this many with no news, the
# next would be the same, and so it sleeps until something happens.
QUIET_STEPS = 3


class VllmScheduler(Scheduler):
    source = Path(vllm.__file__).parent

    def __init__(self, replica: Replica) -> None:
        scenario = replica.scenario
        self._replica, self._core = replica, start_core(replica)
        self._vllm, self._executor = self._core.scheduler, self._core.model_executor
        self._loop = StepLoop(self._core)
        self.num_slots = self._vllm.max_num_running_reqs
        self._groups = groups = Groups(self._vllm.kv_cache_config, scenario.model.kv_groups)
        self._worker = Worker(replica, groups, self.num_slots)
        self._transfers = self._mamba = None
        if self._vllm.connector:
            self._transfers = Transfers(self._executor, scenario, groups)
        if groups.mamba:
            pool = scenario.pool
            self._mamba = MambaStates(groups.mamba, pool.block_size, pool.prefix_cache)
        self._usage, self._inspector = Usage(self._vllm), Inspector(self._vllm, groups, self._mamba)
        given = scenario.engine.args.get("kv_transfer_config", {})
        self.recomputes_failed_handoffs = given.get("kv_load_failure_policy") == "recompute"
        self._checked = scenario.checks == "full"
        if self._checked:
            self._executor.check_step = StepRules(self._vllm, self._core.vllm_config, groups).check
        end_token = getattr(scenario.model, "end_token", None)
        self._requests = Requests(self._core, replica.prefill_only, end_token)
        self._id = self._requests.id_of
        self._open: dict[str, EngineRequest] = {}  # those without a `Finished`
        self._emitted: dict[str, int] = {}  # how many tokens vLLM has given each
        self._in_flight = self._quiet_steps = 0
        self._next: StepPlan | None = None  # made by vLLM, and not yet handed to the engine
        self._late_aborts: list[int] = []
        self._resets: list[bool] = []  # wait for the end of the turn
        self._handoffs: dict[int, Handoff] = {}  # until the engine takes them

    def add(self, requests: Sequence[EngineRequest]) -> EngineOutputs | None:
        """Samples are requests of their own, as vLLM's front end makes them."""
        self._quiet_steps, sampling = 0, requests[0].sampling
        if (
            sampling.min_tokens
            and sampling.end_tokens
            and self._replica.scenario.model.kind == "lengths"
        ):
            raise InputError(
                "vLLM leaves min_tokens to the sampler, and the lengths model has none"
            )
        length, longest = requests[0].source.prompt_len, self._vllm.max_model_len
        if length >= longest:  # its front end checks this
            self._replica.probe.count("never_fits")
            reason = f"a prompt of {length} tokens leaves no room in vLLM's {longest}"
            return EngineOutputs(
                finished=[Finished(r.handle, "rejected", reason) for r in requests]
            )
        for request in requests:
            native = self._requests.make(request)
            self._open[native.request_id], self._emitted[native.request_id] = request, 0
            if self._checked:
                self._inspector.watch(native)
            if self._mamba:
                self._mamba.salts[native.request_id] = request.salt
            self._core.add_request(native)
        return None

    def abort(self, handles: Sequence[int]) -> EngineOutputs | None:
        if self._transfers and self._transfers.step_is_loading:
            self._late_aborts += handles  # that load is part of the step, and so is waited for
            return None
        self._quiet_steps = 0
        finished = []
        for name in map(self._id, handles):
            if name in self._open:
                self._core.abort_requests([name])  # several at once would go in a set's order
                finished.append(self._finish(name, "aborted"))
            elif self._handoffs.pop(int(name), None):
                self.release_handoff(int(name))
                finished.append(Finished(int(name), "aborted"))
        return EngineOutputs(finished=finished)

    def schedule(self, now_ns: int) -> StepPlan | None:
        while plan := self._next or self._next_plan():
            self._next = None
            if plan.wait_for and self._in_flight:  # those transfers start when that step ends
                self._next = plan
                return None
            if not (len(plan.slots) or plan.outputs or plan.wait_for or self._in_flight):
                # Most empty steps only poll the connector, and the engine need not hear of them.
                outputs = self._end_step(cast(Step, plan.native), None)
                if not (outputs.finished or outputs.transfers) and outputs.cache_reset is None:
                    continue
                plan.outputs, plan.native = outputs, None
            self._in_flight += 1
            return plan
        return None

    def update(self, plan: StepPlan, output: ModelOutput) -> EngineOutputs:
        self._in_flight -= 1
        if not isinstance(plan.native, Step):
            return EngineOutputs()
        outputs = self._end_step(plan.native, output if len(plan.slots) else None)
        if plan.drafts is not None:
            outputs.drafted = int(plan.drafts.sum())
            outputs.accepted = int((output.tokens[1:] >= 0).sum())
        return outputs

    def transfer_done(self, transfer: Transfer, ok: bool) -> EngineOutputs | None:
        assert self._transfers is not None
        self._quiet_steps = 0
        if self._mamba and isinstance(transfer.native, TierJob):
            self._mamba.copy(transfer.native, ok)
        self._transfers.transfer_done(transfer, ok)
        late, self._late_aborts = self._late_aborts, []
        outputs = self.abort(late) or EngineOutputs()
        outputs.transfers = self._transfers.startable()
        return outputs

    def hand_over(self) -> Handoff | None:
        return self._handoffs.pop(next(iter(self._handoffs))) if self._handoffs else None

    def release_handoff(self, handle: int) -> None:
        assert self._transfers is not None
        self._quiet_steps = 0
        self._transfers.prompt_sent(self._id(handle))

    def reset_cache(self, preempt: bool) -> EngineOutputs | None:
        self._resets.append(preempt)
        outputs = EngineOutputs()
        self._reset_now(outputs)
        return outputs

    def snapshot(self) -> SchedulerSnapshot:
        written = not (self._next or self._executor.submitted)
        snapshot = self._inspector.snapshot(written, written and not self._in_flight)
        if self._open or self._in_flight:
            return snapshot
        rows = ["the worker's rows"] if self._worker.slots else []
        return replace(snapshot, leftovers=[*self._inspector.leftovers(), *rows])

    def may_refuse(self, request: EngineRequest) -> bool:
        """Whether it may outgrow the length that vLLM has fitted to the pool."""
        return request.source.prompt_len + request.max_tokens > self._vllm.max_model_len

    def describe_block(self, block: int) -> str:
        return self._inspector.describe_block(block)

    def usage(self) -> tuple[int, int, int]:
        return self._usage.blocks()

    def cached_tokens(self, request: EngineRequest) -> int:
        return self._vllm.kv_cache_manager.get_num_cached_tokens(self._requests.make(request))

    def queued_tokens(self) -> int:
        return sum(request.num_tokens for request in waiting_requests(self._vllm))

    def close(self) -> None:
        self._loop.close()

    def _next_plan(self) -> StepPlan | None:
        submitted = self._executor.submitted
        while not submitted:
            if self._loop.blocked or not self._loop.has_work():
                return None
            if self._quiet_steps >= QUIET_STEPS:
                if self._checked and self._open and not (self._transfers and self._transfers.busy):
                    raise stall(self._vllm, self.source)
                return None
            self._loop.advance()  # any step that this turn ends is an empty one, with no outputs
        return self._plan(submitted.popleft())

    def _end_step(self, step: Step, output: ModelOutput | None) -> EngineOutputs:
        names, outputs = list(step.scheduled.num_scheduled_tokens), EngineOutputs()
        sampled = sampled_tokens(output) if output else []
        news = self._transfers.finish(step) if self._transfers else None
        failed = failed_rows(names, output) if output else {}
        if output:
            outputs.finished = self._fail([name for name in failed if not failed[name]])
            self._executor.drafts = proposed_drafts(step.scheduled, output)
        if self._mamba:
            self._mamba.run(step.scheduled, sampled)
        result = ModelRunnerOutput(names, sampled_token_ids=sampled, kv_connector_output=news)
        if names or news:
            self._quiet_steps = 0
            while not self._loop.blocked:  # until the loop waits for this very step
                self._loop.advance()
        step.output = result
        if self._loop.blocked:
            results = self._loop.advance()
            self._take(results, outputs)
            if failed:  # after accepted drafts, which vLLM has now taken and may have ended on
                late = [result.request_id for result in results if result.request_id in failed]
                outputs.finished = [*outputs.finished, *self._fail(late)]
        if self._transfers:
            outputs.transfers = self._transfers.startable()
        self._reset_now(outputs)
        return outputs

    def _plan(self, step: Step) -> StepPlan:
        scheduled = step.scheduled
        if not self._open.keys() >= scheduled.num_scheduled_tokens.keys():
            raise InvariantError("completed_once", "vLLM scheduled a request that has finished")
        plan = self._worker.plan(scheduled, self._open)
        plan.new = [self._with_cached_tokens(new) for new in plan.new]
        plan.native = step
        plan.running, plan.waiting = self._vllm.get_request_counts()
        plan.shared_blocks = self._usage.shared(scheduled)
        plan.usage = np.array([self._usage.blocks()], np.int64)
        preempted = [int(name) for name in scheduled.preempted_req_ids or () if name in self._open]
        started: Sequence[Transfer] = ()
        if self._transfers:
            plan.wait_for = self._transfers.launch(step)
            started = self._transfers.startable()
        if preempted or started:
            plan.outputs = EngineOutputs(preempted=sorted(preempted), transfers=started)
        if self._checked:
            for name in self._inspector.rare_states(scheduled, plan):
                self._replica.probe.counters[name] += 1
        self._quiet_steps = 0 if len(plan.slots) else self._quiet_steps + 1
        return plan

    def _with_cached_tokens(self, new: NewRequest) -> NewRequest:
        stats = self._vllm.requests[self._id(new.handle)].prefill_stats
        if stats is None or not self._replica.scenario.pool.tiers:
            return new
        on_device = min(stats.num_local_cached_tokens, new.computed)
        return replace(new, cached=(on_device, new.computed - on_device))

    def _fail(self, names: Sequence[str]) -> list[Finished]:
        """vLLM's sampler cannot fail a row, so this ends it as vLLM ends a failed load."""
        names = [name for name in names if name in self._open]
        for name in names:
            self._vllm.finish_requests(name, RequestStatus.FINISHED_ERROR)
        reason = "the sampler failed its row: NaN, +inf or no token left"
        return [self._finish(name, "error", reason) for name in names]

    def _take(self, results: Sequence[EngineCoreOutput], outputs: EngineOutputs) -> None:
        emitted, finished = {}, list(outputs.finished)
        for result in results:
            name, tokens = result.request_id, result.new_token_ids
            if (request := self._open.get(name)) is None:
                raise InvariantError(
                    "completed_once", "vLLM has output for a request that has finished"
                )
            # A decode replica draws again what the prefill replica has sent.
            sent = 0 if request.output is None else len(request.output)
            emitted[request.handle] = tokens[max(sent - self._emitted[name], 0) :]
            self._emitted[name] += len(tokens)
            if self._transfers and result.kv_transfer_params:
                tables = result.kv_transfer_params["remote_block_ids"]
                ours = [our_blocks(tables[group]) for group in self._groups.attention]
                self._handoffs[request.handle] = Handoff(
                    request.handle, np.array(tokens, np.int32), ours
                )
                self._transfers.prompts_held += 1
                del self._open[name], self._emitted[name]
            elif result.finish_reason is not None:
                finished.append(self._finish(name, *self._outcome(name, result.finish_reason)))
        if emitted:
            outputs.set_tokens(emitted)
        outputs.finished = finished

    def _outcome(self, name: str, reason: FinishReason) -> tuple[str, str]:
        request, longest = self._open[name], self._vllm.max_model_len
        if reason == FinishReason.ERROR:
            return "error", "the KV transfer failed"
        emitted = self._emitted[name]
        cut_short = emitted < request.max_tokens and request.source.prompt_len + emitted >= longest
        if reason == FinishReason.LENGTH and cut_short:
            self._replica.probe.count("outgrew_pool")
            return "error", f"it outgrew the {longest} tokens that vLLM fits in this pool"
        return str(reason), ""

    def _finish(self, name: str, outcome: str, reason: str = "") -> Finished:
        del self._emitted[name]
        return Finished(self._open.pop(name).handle, outcome, reason)

    def _reset_now(self, outputs: EngineOutputs) -> None:
        """vLLM takes such a call only between the turns of its loop."""
        while self._resets and not (self._loop.blocked or self._next or self._executor.submitted):
            self._quiet_steps = 0
            try:
                done = self._core.reset_prefix_cache(self._resets.pop(0))
            except RuntimeError as error:
                if "Failed to reset KV cache" not in str(error):
                    raise
                done = False  # its answer to the caller while a transfer holds blocks
            outputs.cache_reset = done or bool(outputs.cache_reset)

"""SGLang's scheduler behind our interface. We stand where its tokenizer manager does."""

from array import array
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sglang
from sglang.srt.managers import io_struct as messages
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.sampling_params import SamplingParams

from testbed.adapters.sglang.batches import Batches, fill_in
from testbed.adapters.sglang.inspection import Inspector, native_salt, radix_key
from testbed.adapters.sglang.pages import Pages
from testbed.adapters.sglang.server import Server
from testbed.adapters.sglang.settings import DEFAULT_CONTEXT, settings_of
from testbed.core.errors import InputError, InvariantError
from testbed.core.outputs import EngineOutputs, Finished
from testbed.core.plan import FAILED
from testbed.core.request import EngineRequest
from testbed.core.scheduler import Scheduler, SchedulerSnapshot
from testbed.core.step import ModelOutput, StepPlan
from testbed.sim.kinds import Replica, kv_groups

# Its loop spins while it has requests but no batch. Some of its rules count those turns.
QUIET_TURNS = 64
_NO_ROWS = np.zeros(0, np.int32)


def _rid(handle: int) -> str:
    """All have one length, as SGLang's own do: an abort takes every id that starts with its id."""
    return f"{handle:012}"


class SglangScheduler(Scheduler):
    source = Path(sglang.__file__).parent

    def __init__(self, replica: Replica) -> None:
        scenario, settings = replica.scenario, settings_of(replica)
        self._replica, self._counters = replica, replica.probe.counters
        self._server = Server(settings, self._launch)
        self._sglang = self._server.scheduler
        self.num_slots = len(self._sglang.req_to_token_pool.req_to_token)
        self._pages = Pages(self._sglang, settings, kv_groups(scenario))
        self._batches = Batches(self._pages, self.num_slots, self._counters)
        self._inspector = Inspector(self._sglang, self._pages)
        self._checked = self._batches.counting = scenario.checks == "full"
        self._requests: dict[str, EngineRequest] = {}  # until SGLang's last word on them
        self._emitted: dict[str, int] = {}
        self._aborted: set[str] = set()
        self._failed: set[str] = set()  # by our sampler
        self._launched: deque[StepPlan] = deque()

    def add(self, requests: Sequence[EngineRequest]) -> None:
        """Samples are requests of their own, as in SGLang's front end."""
        for request in requests:
            self._require_room_in_context(request)
            rid = _rid(request.handle)
            self._requests[rid], self._emitted[rid] = request, 0
            self._sglang.inbox.append(self._message(request))

    def abort(self, handles: Sequence[int]) -> None:
        for rid in map(_rid, handles):
            self._aborted.add(rid)
            self._sglang.inbox.append(messages.AbortReq(rid=rid))

    def reset_cache(self, preempt: bool) -> None:
        """With `preempt`, it is what a client sends around an update of the weights."""
        inbox = self._sglang.inbox
        if preempt:
            inbox.append(messages.PauseGenerationReqInput(mode="retract"))
        inbox.append(messages.FlushCacheReqInput())
        if preempt:
            inbox.append(messages.ContinueGenerationReqInput(torch_empty_cache=False))

    def schedule(self, now_ns: int) -> StepPlan | None:
        self._run_until_busy()
        outputs = self._collect()
        if self._launched:
            plan = self._launched.popleft()
        elif outputs.finished or outputs.preempted or outputs.cache_reset is not None:
            plan = StepPlan(_NO_ROWS, _NO_ROWS, _NO_ROWS, self._batches.tables)
        else:
            if self._requests and self._server.awaited is None:
                raise self._inspector.stall(self._requests)
            return None
        plan.outputs = outputs
        return plan

    def update(self, plan: StepPlan, output: ModelOutput) -> EngineOutputs:
        if plan.native is None:
            return EngineOutputs()
        if self._server.awaited is not plan.native:
            raise InvariantError("plan_is_valid", "SGLang does not read its oldest step's result")
        for handle, token in zip(plan.handles.tolist(), output.tokens[0].tolist(), strict=True):
            if (rid := _rid(handle)) not in self._requests:
                self._counters["step_after_finish"] += 1
            elif rid not in self._batches.rows:
                self._counters["stale_output"] += 1
            elif token == FAILED:
                self._failed.add(rid)
        fill_in(plan.native, output)
        self._server.resume()
        return self._collect()

    def snapshot(self) -> SchedulerSnapshot:
        with self._server.active():
            return self._inspector.snapshot(self._requests)

    def describe_block(self, block: int) -> str:
        return self._inspector.describe_block(block)

    def usage(self) -> tuple[int, int, int]:
        return self._pages.usage()

    def cached_tokens(self, request: EngineRequest) -> int:
        key = radix_key(array("q", request.tokens()[:-1].tolist()), request.salt)
        return int(self._sglang.tree_cache.tree_core.match_full_device_prefix(key)[0])

    def queued_tokens(self) -> int:
        unread = sum(len(getattr(message, "input_ids", ())) for message in self._sglang.inbox)
        return unread + sum(request.seqlen for request in self._sglang.waiting_queue)

    def close(self) -> None:
        self._server.close()

    def _require_room_in_context(self, request: EngineRequest) -> None:
        length = request.source.prompt_len + request.max_tokens
        pool = self._sglang.max_total_num_tokens
        if self._replica.max_model_len is None and min(length, pool) > DEFAULT_CONTEXT:
            raise InputError(
                f"request {request.source.id} may reach {length:,} tokens: past "
                f"{DEFAULT_CONTEXT:,}, the sglang engine needs scheduler.max_model_len"
            )

    def _message(self, request: EngineRequest) -> Any:
        parameters = SamplingParams(
            max_new_tokens=request.max_tokens, stop_token_ids=list(request.sampling.end_tokens)
        )
        parameters.normalize(None)
        return messages.TokenizedGenerateReqInput(
            rid=_rid(request.handle),
            input_ids=array("q", request.tokens().tolist()),
            sampling_params=parameters,
            priority=request.priority if self._sglang.enable_priority_scheduling else None,
            cache_salt=native_salt(request.salt),
            stream=True,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids")),
            token_ids_logprob=None,
        )

    def _run_until_busy(self) -> None:
        """Turn the loop until it launches a step or waits for one, or has had an idle turn."""
        for _ in range(QUIET_TURNS + len(self._sglang.inbox)):
            if self._launched or self._server.awaited is not None:
                return
            with self._server.active():
                idle = not self._sglang.inbox and self._sglang.is_fully_idle()
            self._server.resume()
            if idle:
                return

    def _launch(self, batch: ScheduleBatch) -> GenerationBatchResult:
        self._note_retractions()
        if unknown := [native.rid for native in batch.reqs if native.rid not in self._requests]:
            raise InvariantError("plan_is_valid", f"SGLang runs the finished request {unknown[0]}")
        plan = self._batches.launch(batch, [self._requests[native.rid] for native in batch.reqs])
        plan.running, plan.waiting = len(self._batches.rows), len(self._sglang.waiting_queue)
        plan.usage = np.array([self._pages.usage()], np.int64)
        if self._checked:
            for native in batch.reqs:
                self._inspector.watch(native, self._requests[native.rid].salt)
            self._counters["mixed_batch"] += batch.forward_mode.is_mixed()
        self._launched.append(plan)
        return plan.native

    _preempted: tuple[int, ...] = ()

    def _note_retractions(self) -> None:
        rows = self._batches.rows
        for rid in [rid for rid, row in rows.items() if row.retracted]:
            self._preempted += (rows.pop(rid).request.handle,)

    def _collect(self) -> EngineOutputs:
        """Read what SGLang has sent."""
        self._note_retractions()
        outputs = EngineOutputs(preempted=self._preempted)
        self._preempted = ()
        emitted: dict[int, list[int]] = {}
        finished = []
        while self._sglang.outbox:
            message = self._sglang.outbox.popleft()
            if isinstance(message, messages.FlushCacheReqOutput):
                outputs.cache_reset = message.success or bool(outputs.cache_reset)
            elif isinstance(message, messages.AbortReq):
                finished.append(self._finish(message.rid, message.finished_reason))
            elif isinstance(message, messages.BatchTokenIDOutput):
                bounds = message.output_ids_offsets
                for i, rid in enumerate(message.rids):
                    tokens = message.output_ids_flat[bounds[i] : bounds[i + 1]].tolist()
                    handle = self._open(rid).handle
                    if tokens and rid not in self._failed:
                        emitted.setdefault(handle, []).extend(tokens)
                        self._emitted[rid] += len(tokens)
                    if reason := message.finished_reasons[i]:
                        finished.append(self._finish(rid, reason))
        if emitted:
            outputs.set_tokens(emitted)
        outputs.finished = finished
        return outputs

    def _open(self, rid: str) -> EngineRequest:
        if rid not in self._requests:
            raise InvariantError("ends_once", f"SGLang reports on the finished request {int(rid)}")
        return self._requests[rid]

    def _finish(self, rid: str, reason: dict[str, Any] | None) -> Finished:
        finished = Finished(self._open(rid).handle, *self._outcome(rid, reason or {}))
        del self._requests[rid], self._emitted[rid]
        self._batches.rows.pop(rid, None)
        self._aborted.discard(rid)
        self._failed.discard(rid)
        return finished

    def _outcome(self, rid: str, reason: dict[str, Any]) -> tuple[str, str]:
        kind, emitted = reason.get("type", "abort"), self._emitted[rid]
        if kind == "abort":
            if not reason.get("status_code"):
                if rid not in self._aborted:
                    name = self._requests[rid].source.id
                    raise InvariantError("ends_once", "SGLang aborted a request unasked", name)
                return "aborted", ""
            self._counters["never_fits"] += not emitted
            return "error" if emitted else "rejected", f"SGLang: {reason['message']}"
        if rid in self._failed:
            return "error", "the sampler failed its row: NaN, +inf or no token left"
        if kind == "length" and emitted == reason["length"] < self._requests[rid].max_tokens:
            self._counters["outgrew_pool"] += 1
            return "error", f"it outgrew the {emitted} output tokens that SGLang fits in this pool"
        return kind, ""

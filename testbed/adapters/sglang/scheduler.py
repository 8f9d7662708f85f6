"""SGLang's scheduler behind our interface."""

from array import array
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sglang
from sglang.srt.managers import io_struct as messages
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from testbed.adapters.sglang.batches import Batches, Row, fill_in
from testbed.adapters.sglang.calls import Calls, rid_of
from testbed.adapters.sglang.findings import holder_of
from testbed.adapters.sglang.hicache import CopyEngine
from testbed.adapters.sglang.inspection import Inspector, radix_key
from testbed.adapters.sglang.pages import Pages
from testbed.adapters.sglang.server import Server
from testbed.adapters.sglang.settings import DEFAULT_CONTEXT, may_not_fit, settings_of
from testbed.adapters.sglang.shortage import Shortages
from testbed.adapters.sglang.step_rules import StepRules
from testbed.core.errors import InputError, InvariantError
from testbed.core.outputs import EngineOutputs, Finished, Transfer
from testbed.core.plan import FAILED
from testbed.core.request import EngineRequest
from testbed.core.scheduler import Scheduler, SchedulerSnapshot
from testbed.core.step import ModelOutput, StepPlan
from testbed.sim.kinds import Replica, kv_groups

# Its loop spins while it has requests but no batch, and some of its rules count those turns.
QUIET_TURNS = 64
_NO_ROWS = np.zeros(0, np.int32)


class SglangScheduler(Scheduler):
    source = Path(sglang.__file__).parent

    def __init__(self, replica: Replica) -> None:
        self._replica, self._settings = replica, settings_of(replica)
        self._server = Server(self._settings, self._launch)
        self._sglang = self._server.scheduler
        self.num_slots = len(self._sglang.req_to_token_pool.req_to_token)
        self._pages = Pages(self._sglang, self._settings, kv_groups(replica.scenario))
        self._batches = Batches(self._pages, self.num_slots, self._settings.drafts)
        by_priority = self._sglang.enable_priority_scheduling
        end_token = getattr(replica.scenario.model, "end_token", None)
        self._calls = Calls(by_priority, end_token, replica.probe.counters)
        self._inspector = Inspector(self._sglang, self._pages)
        self._rules = StepRules(self._sglang, self._settings)
        self._copies = None
        if tiers := replica.scenario.pool.tiers:
            self._copies = CopyEngine(self._sglang.tree_cache, self._pages, tiers[0].name)
        self._checked = replica.scenario.checks == "full"
        self._shortages = Shortages(
            self._sglang, self._pages, self._inspector, self._settings.drafts
        )
        if self._checked:
            self._sglang.watch_prefill = self._shortages.watch_prefill
            self._sglang.watch_decode = self._shortages.watch_decode
        self._launched: deque[StepPlan] = deque()
        self._retracted: list[int] = []  # handles, until they are reported
        self._shared = 0, 0  # the rows when shared blocks were last counted, and that count

    def add(self, requests: Sequence[EngineRequest]) -> None:
        """Samples are requests of their own, as SGLang's front end makes them."""
        for request in requests:
            self._require_supported(request)
            self._sglang.inbox.append(self._calls.submit(request))

    def abort(self, handles: Sequence[int]) -> None:
        self._sglang.inbox.extend(map(self._calls.abort, handles))

    def reset_cache(self, preempt: bool) -> None:
        """With `preempt`, it is what a client sends around an update of the weights."""
        inbox = self._sglang.inbox
        if preempt:
            inbox.append(messages.PauseGenerationReqInput(mode="retract"))
            if self._checked:
                self._rules.note_pause(inbox[-1], self._batches.rows.values())
        inbox.append(messages.FlushCacheReqInput())
        if preempt:
            inbox.append(messages.ContinueGenerationReqInput(torch_empty_cache=False))

    def schedule(self, now_ns: int) -> StepPlan | None:
        self._turn_until_busy()
        outputs = self._collect()
        flushed = outputs.cache_reset is not None
        if self._launched:
            plan = self._launched.popleft()
        elif outputs.finished or outputs.preempted or outputs.transfers or flushed:
            plan = StepPlan(_NO_ROWS, _NO_ROWS, _NO_ROWS, self._batches.tables)
        elif self._calls and self._server.awaited is None and not self._copying:
            raise self._inspector.stall(self._calls)
        else:
            return None
        plan.outputs = outputs
        return plan

    def update(self, plan: StepPlan, output: ModelOutput) -> EngineOutputs:
        if plan.native is None:
            return EngineOutputs()
        if self._server.awaited is not plan.native.result:
            raise InvariantError("plan_is_valid", "SGLang does not read its oldest step's result")
        for line, column in np.argwhere(output.tokens == FAILED).tolist():
            row = plan.native.rows[column]
            rid = row.native.rid
            if self._batches.rows.get(rid) is row:  # or else SGLang drops the output
                call = self._calls[rid]
                call.fails_at = call.sent + line
        fill_in(plan, output)
        if self._copies:
            self._copies.forwards.ended += 1
        self._server.resume()
        outputs = self._collect()
        if plan.drafts is not None:
            outputs.drafted = int(plan.drafts.sum())
            outputs.accepted = int((output.tokens[1:] >= 0).sum())
        return outputs

    def transfer_done(self, transfer: Transfer, ok: bool) -> EngineOutputs:
        """Only a replica's death fails one."""
        assert self._copies is not None
        self._copies.transfer_done(transfer)
        return EngineOutputs(transfers=self._copies.startable())

    def snapshot(self) -> SchedulerSnapshot:
        self._server.activate()
        loads = self._copies.loads() if self._copies else []
        loading = {block for load in loads for block in load.blocks.tolist()}
        return self._inspector.snapshot(not self._calls, loading)

    def describe_block(self, block: int) -> str:
        return "free" if block in self._pages.free_list() else "in use or cached"

    def may_refuse(self, request: EngineRequest) -> bool:
        """For the checkers: whether SGLang may reject the request, or cut its output."""
        bounded = self._settings.arguments.get("max_queued_requests") is not None
        return bounded or may_not_fit(self._settings, request.source.prompt_len, request.max_tokens)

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

    def _require_supported(self, request: EngineRequest) -> None:
        scenario = self._replica.scenario
        banned = set(request.sampling.end_tokens if request.sampling.min_tokens else ())
        forced: Sequence[int] = ()
        if request.source.options.max_thinking_tokens is not None:
            forced = scenario.thinking.end_tokens or [self._replica.vocab_size - 1]
        if banned and (scenario.model.kind == "lengths" or not banned.isdisjoint(forced)):
            raise InputError(
                "min_tokens: SGLang enforces it only through logits, which neither the lengths "
                "model nor a token that closes a thinking span has"
            )
        length = request.source.prompt_len + request.max_tokens
        pool = self._sglang.max_total_num_tokens
        if self._replica.max_model_len is None and min(length, pool) > DEFAULT_CONTEXT:
            raise InputError(
                f"request {request.source.id} may reach {length:,} tokens: past "
                f"{DEFAULT_CONTEXT:,}, the sglang engine needs scheduler.max_model_len"
            )

    @property
    def _copying(self) -> bool:
        return self._copies is not None and self._copies.busy

    def _turn_until_busy(self) -> None:
        """Turn the loop until it launches a step or waits for one, or has had an idle turn."""
        self._server.activate()
        for turn in range(QUIET_TURNS):
            if self._launched or self._server.awaited is not None:
                return
            idle = not self._sglang.inbox and self._sglang.is_fully_idle()
            self._server.resume()
            if idle or (turn and self._copying):
                return

    def _launch(self, batch: ScheduleBatch) -> GenerationBatchResult:
        victims = self._note_retractions()
        requests = [self._calls.open(native.rid).request for native in batch.reqs]
        if self._checked and self._batches.replaces_blocks(batch):
            self._replica.probe.counters["blocks_replaced"] += 1
        plan = self._batches.launch(batch, requests)
        for new in plan.new:
            call = self._calls[rid_of(new.handle)]
            call.stub = new.prompt_len < call.request.source.prompt_len
        if self._checked:
            self._check(batch, plan, victims)
        plan.running, plan.waiting = len(self._batches.rows), len(self._sglang.waiting_queue)
        if plan.new or self._shared[0] != plan.running:
            self._shared = plan.running, self._batches.shared_blocks()
        plan.shared_blocks = self._shared[1]
        plan.usage = np.array([self._pages.usage()], np.int64)
        if self._copies:
            self._copies.forwards.launched += 1
            if batch.hicache_consumer_index >= 0:
                plan.wait_for = self._copies.loads()
        self._launched.append(plan)
        return plan.native.result

    def _check(self, batch: ScheduleBatch, plan: StepPlan, victims: list[Row]) -> None:
        new = [self._batches.rows[rid_of(request.handle)] for request in plan.new]
        for row in new:
            self._inspector.watch(row.native, row.request.salt)
        if batch.forward_mode.is_mixed():
            self._replica.probe.counters["mixed_batch"] += 1
        self._rules.check(batch, plan.native.rows, new, victims)

    def _note_retractions(self) -> list[Row]:
        rows = self._batches.rows
        victims = [rows.pop(rid) for rid, row in list(rows.items()) if row.retracted]
        self._retracted += [row.request.handle for row in victims]
        return victims

    def _with_holder(self, finished: Finished) -> Finished:
        pools = self._shortages.by_rid.pop(rid_of(finished.handle), ())
        return finished._replace(reason=finished.reason + holder_of(pools))

    def _collect(self) -> EngineOutputs:
        self._note_retractions()
        outputs = self._calls.read(self._sglang.outbox)
        self._sglang.outbox.clear()
        outputs.preempted, self._retracted = self._retracted, []
        if self._copies:
            outputs.transfers = self._copies.startable()
        outputs.finished = list(map(self._with_holder, outputs.finished))
        for finished in outputs.finished:
            self._batches.rows.pop(rid_of(finished.handle), None)
        return outputs

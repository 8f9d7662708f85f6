"""What a scenario's keys and SGLang's own options promise of each batch that it launches."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch

from testbed.adapters.sglang.batches import Row
from testbed.adapters.sglang.inspection import radix_key
from testbed.adapters.sglang.settings import Settings
from testbed.core.errors import InvariantError


class StepRules:
    def __init__(self, scheduler: Any, settings: Settings) -> None:
        self._sglang, self._settings = scheduler, settings
        self._pauses: list[tuple[Any, list[Row]]] = []  # each message, and the rows when it came

    def note_pause(self, message: Any, rows: Iterable[Row]) -> None:
        self._pauses.append((message, list(rows)))

    def check(
        self, batch: ScheduleBatch, rows: Sequence[Row], new: Sequence[Row], victims: Sequence[Row]
    ) -> None:
        """`new` are the rows that it admitted for this batch, and `victims` those it retracted."""
        self._check_pauses()
        arguments = self._settings.arguments
        prefills = (
            len(rows) - len(batch.decoding_reqs or ()) if batch.forward_mode.is_extend() else 0
        )
        for name, count in (
            ("max_running_requests_cap", len(rows)),
            ("prefill_max_requests", prefills),
        ):
            if count > (arguments.get(name) or count):
                detail = f"the step has {count} such requests, and {name} is {arguments[name]}"
                raise InvariantError("step_within_limits", detail)
        if arguments["enable_priority_scheduling"]:
            self._check_admission(new, victims)
        if arguments["retraction_policy"] == "priority" and batch.forward_mode.is_decode():
            self._check_retraction(rows, victims)
        # A window or a load from the host can make a hit shorter than the tree's match.
        if not self._settings.window and not self._sglang.enable_hierarchical_cache:
            self._check_hits(new)

    def _check_pauses(self) -> None:
        while self._pauses and not any(self._pauses[0][0] is m for m in self._sglang.inbox):
            for row in self._pauses.pop(0)[1]:
                if not row.retracted and row.native.kv.holds_kv:
                    raise row.broke("reset_preempts_all", "has kept its KV through the pause")

    def _check_admission(self, new: Sequence[Row], victims: Sequence[Row]) -> None:
        just_queued = [row.native for row in victims]
        for row in new:
            for waiting in self._sglang.waiting_queue:
                if self._rank(waiting) < self._rank(row.native) and waiting not in just_queued:
                    detail = f"was admitted, and one of priority {waiting.priority} waits"
                    raise row.broke("admitted_in_order", detail)

    def _check_retraction(self, rows: Sequence[Row], victims: Sequence[Row]) -> None:
        for victim in victims:
            for row in rows:
                if self._rank(row.native) > self._rank(victim.native):
                    detail = f"was retracted, and one of priority {row.native.priority} runs on"
                    raise victim.broke("preempted_in_order", detail)

    def _rank(self, native: Any) -> int:
        low_first = self._settings.arguments["schedule_low_priority_values_first"]
        return int(native.priority if low_first else -native.priority)

    def _check_hits(self, new: Sequence[Row]) -> None:
        for row in new:
            key = radix_key(row.tokens[:-1], row.request.salt)
            cached = self._sglang.tree_cache.tree_core.match_full_device_prefix(key)[0]
            if row.native.prefix_len < cached:
                detail = f"starts at token {row.native.prefix_len}, and the tree has {cached}"
                raise row.broke("hit_is_longest_prefix", detail)

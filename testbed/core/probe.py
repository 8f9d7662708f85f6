"""How a run is watched: counters of rare states, and observers that change nothing."""

from collections import Counter
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.events import Event

COUNTERS = {
    "preemption": "a request was preempted",
    "preempted_in_prefill": "a request was preempted before its prompt was computed",
    "preempted_in_batch": "the victim had already been given blocks for this step",
    "resume_with_hits": "a preempted request found some of its blocks still cached",
    "never_fits": "a request was rejected because it can never fit",
    "outgrew_pool": "a sequence outgrew the whole pool",
    "fork": "the samples of a request forked from its prompt",
    "fork_refused": "a fork met a full pool",
    "fork_from_aborted": "an aborted sample finished the prefill for its siblings",
    "beam_pruned": "a beam update dropped a beam",
    "beam_update_in_full_pool": "a beam update had to copy into the blocks that it pruned",
    "beam_update_refused": "a beam update was refused, and the group preempted",
    "beam_resumed": "a preempted beam group was recomputed",
    "row_failed": "the sampler failed a row",
    "abort_before_scheduler": "a call was cancelled before it reached a scheduler",
    "abort_waiting": "a sequence was aborted in the queue",
    "abort_running": "a running sequence was aborted",
    "abort_in_flight": "an abort met a step in flight",
    "abort_in_transfer": "a sequence was aborted during its KV transfer",
    "abort_child": "one sample was aborted by its own id",
    "abort_late": "an abort came after its request had ended",
    "abort_after_id_reuse": "a late abort or timer came when the id was in use again",
    "timeout": "a call or an attempt timed out",
    "retry": "a call was tried again",
    "duplicate_id": "a submission was rejected for an id that is in use",
    "batch_rejected": "a batch of several requests was rejected whole",
    "shutdown_with_open_calls": "a shutdown met open calls",
    "teardown_error": "a step of a teardown raised",
    "dispatch_error": "a dispatch worker raised",
    "stop_token": "an end token or stop token ended a sequence",
    "stop_sequence": "a run of stop tokens ended a sequence",
    "stop_string": "a stop string ended a sequence",
    "thinking_closed": "a thinking span was closed by its budget",
    "output_dropped": "a step in flight held a request that had ended",
    "output_after_preemption": "a request was preempted while a step in flight sampled for it",
    "draft_rejected": "the slots of rejected drafts went back to the pool",
    "tier_load": "a request loaded KV from a tier",
    "tier_store": "the KV of a request that left the batch went to a tier",
    "waited_for_store": "a running request waited for blocks that a store held",
    "load_behind_step": "a load waited for a step in flight that could touch its blocks",
    "load_cancelled": "a load that waited for a step never started, as its request was aborted",
    "transfer": "KV was copied to a decode replica, or to or from a tier",
    "transfer_failed": "a transfer failed",
    "prefill_died_in_transfer": "a prefill replica died after the decode side reserved blocks",
    "replica_died": "a replica was killed or crashed",
}


class Observer:
    """Sees a run and changes nothing. It raises `InvariantError` to stop the run."""

    def on(self, event: Event) -> None:
        pass

    def on_idle(self, system: Any) -> None:
        """Nothing is left to happen."""

    def story(self, error: InvariantError) -> list[str]:
        """What it saw happen to the block or the request that an error concerns."""
        return []


class Probe:
    """What every part reports to. Hot paths test `observers` before they call `emit`."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.observers: list[Observer] = []  # of everything
        self.audits: list[Observer] = []  # of the idle system only

    def count(self, name: str) -> None:
        if name not in COUNTERS:
            raise KeyError(f"no counter is named {name}")
        self.counters[name] += 1

    def emit(self, event: Event) -> None:
        for observer in self.observers:
            observer.on(event)

"""How a run is watched: counters of rare states, and observers that change nothing."""

from collections import Counter
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.plan import Output, Span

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
    "transfer": "KV was copied to a decode replica",
    "transfer_failed": "a transfer failed",
    "prefill_died_in_transfer": "a prefill replica died after the decode side reserved blocks",
    "replica_died": "a replica was killed or crashed",
}


class Observer:
    """Sees a run and changes nothing. It raises `InvariantError` to stop the run.

    | Event | Subject | Detail |
    |---|---|---|
    | `submit` | the requests of one call to the front end, before it sees them | |
    | `client` | a scenario's event, just before it is carried out | |
    | `attempt` | the jobs of a new attempt | |
    | `admit` | a job | the tokens found in the cache |
    | `preempt` | a job | |
    | `end` | a job that a scheduler is done with | its outcome and reason |
    | `commit` | an engine whose span has ended | |
    | `transfer` | a job whose transfer begins | the source and the target blocks |
    | `transfer_end` | the same job | whether the KV was copied |
    | `replica_died` | an engine | |
    | `chunk` | a job | its `ChunkRecord` |
    | `result` | a job | a `SequenceRecord` of it |
    """

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        pass

    def on_span(self, engine: Any, span: Span, output: Output) -> None:
        """The runner has just carried out `span`, whose steps start now."""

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

    def emit(self, kind: str, subject: Any, detail: Any = None) -> None:
        for observer in self.observers:
            observer.on_event(kind, subject, detail)

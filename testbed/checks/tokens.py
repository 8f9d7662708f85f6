"""Follows each token from the sampler to the result, and compares that with the run alone."""

from collections import defaultdict
from typing import Any

from testbed.checks.alone import Alone, RunAlone
from testbed.checks.journal import name_of
from testbed.core.errors import InvariantError
from testbed.core.plan import FAILED, Output, Span
from testbed.core.pool import blocks_for
from testbed.core.probe import Observer
from testbed.core.records import SequenceRecord
from testbed.engine.job import Job
from testbed.serving.cluster import NO_REPLICA


class TokenChecks(Observer):
    """Without `alone`, as for a user's sampler or an `hf` model, no tokens are predicted."""

    def __init__(self, alone: RunAlone | None, capacity: int) -> None:
        self.alone, self.capacity = alone, capacity
        self._sampled: dict[Job, list[int]] = defaultdict(list)
        self._in_flight: dict[int, list[Job]] = {}  # by replica
        self._poisoned: set[Job] = set()
        self._let_down: set[int] = set()  # groups whose replica or transfer has failed
        self._beams: tuple[Job | None, list[Alone] | None] = None, None

    def on_span(self, engine: Any, span: Span, output: Output) -> None:
        parents = dict(span.forks)
        slots = [*span.slots.tolist(), *parents]
        self._in_flight[engine.replica] = sampling = []
        for slot, token in zip(slots, output.tokens[0].tolist(), strict=True):
            job = engine.scheduler.jobs[slot]
            if slot in span.poisoned or parents.get(slot) in span.poisoned:
                self._poisoned.add(job)
                if token >= 0 and slot in span.poisoned:
                    detail = f"{name_of(job)} drew token {token} from logits with a NaN"
                    raise InvariantError("nan_row_fails", detail, job.id)
            if token >= 0:
                self._sampled[job].append(token)
                sampling.append(job)
            elif token == FAILED and not self.alone:
                self._poisoned.add(job)
        found = output.details.candidates if span.beams and output.details else ()
        for group, candidates in zip(span.beams, found, strict=True):
            job = engine.scheduler.jobs[int(group.slots[0])]
            if job.slot in span.poisoned and len(candidates.tokens):
                raise InvariantError("nan_row_fails", "a beam with a NaN went on", job.id)

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "commit":
            for job in self._in_flight.pop(subject.replica, ()):
                if not job.closed:
                    self._check_dispatched(job, job.transcript.tokens, may_lack=0)
        elif kind == "result":
            if not subject.search:
                # An early end may leave behind the token of the step in flight.
                raised = detail.outcome == "error" and "raise_in_worker" in subject.mishaps
                self._check_dispatched(subject, detail.tokens.tolist(), raised or not subject.ended)
            if self.alone and detail.outcome != "rejected":
                self._compare(self.alone, subject, detail)
        elif kind == "replica_died":
            groups = subject.listener.groups
            self._let_down |= {g for g in groups for j in groups[g].values() if j.engine is subject}
        elif (kind == "transfer_end" and not detail) or (kind == "end" and detail == NO_REPLICA):
            self._let_down.add(subject.group)
        if kind in ("end", "result") and subject.ended and subject.closed:
            self._sampled.pop(subject, None)

    def _check_dispatched(self, job: Job, emitted: list[int], may_lack: int) -> None:
        sampled = self._sampled.get(job, [])
        if emitted != sampled[: len(emitted)]:
            detail = f"{name_of(job)} sampled {sampled[-8:]}, but emitted {emitted[-8:]}"
            raise InvariantError("emitted_equals_sampled", detail, job.id)
        if len(emitted) < len(sampled) - may_lack:
            detail = (
                f"{name_of(job)} sampled {len(sampled)} tokens, but {len(emitted)} came through"
            )
            raise InvariantError("dispatch_drains", detail, job.id)

    def _compare(self, alone: RunAlone, job: Job, record: SequenceRecord) -> None:
        tokens, outcome, extra = record.tokens.tolist(), record.outcome, record.extra or {}
        complete = outcome in ("length", "stop")
        if job.search:
            if not complete and (outcome != "error" or self._excused(job, record)):
                return
            wanted = self._beam(alone, job, record.sample)
        elif job.settings.options.embedding and not complete:
            if outcome == "error" and not self._excused(job, record):
                raise InvariantError("error_has_a_cause", f"it ended with {record.reason}", job.id)
            return
        else:
            unexplained = outcome == "error" and not self._excused(job, record)
            wanted = alone.sample(job.request, job.sample, len(tokens) + unexplained)
            if unexplained and wanted.tokens[:-1] == tokens and wanted.outcome != "error":
                detail = f"{name_of(job)} ended as error ({record.reason}), but alone it goes on"
                raise InvariantError("error_has_a_cause", detail, job.id)
            if not complete and not unexplained and self._cut_at_its_end(job, wanted):
                wanted = wanted._replace(outcome=None)

        pairs: list[tuple[str, Any, Any]] = [("tokens", tokens, wanted.tokens)]
        if complete or wanted.outcome:
            pairs.append(("outcome", outcome, wanted.outcome or "it goes on"))
        if job.settings.text:
            pairs.append(("text", extra.get("text"), wanted.text))
        pairs += [(name, extra.get(name), value) for name, value in wanted.columns().items()]
        if job.settings.options.embedding and job not in self._poisoned:
            vector = alone.model.embedding(job.request.prompt()).tolist()
            pairs.append(("embedding", extra.get("embedding"), vector))
        for what, got, expected in pairs:
            if got != expected:
                invariant = "stops_as_alone" if what in ("outcome", "text") else "equals_run_alone"
                if what == "tokens" and tokens[: len(expected)] == expected:
                    invariant = "stops_as_alone"
                detail = f"{name_of(job)} has the {what} {_tail(got, expected)}"
                raise InvariantError(invariant, f"{detail}; alone, {_tail(expected, got)}", job.id)

    def _cut_at_its_end(self, job: Job, wanted: Alone) -> bool:
        """A replica can crash between a step's last token and the end that it brings."""
        return job.group in self._let_down and wanted.outcome is not None

    def _beam(self, alone: RunAlone, job: Job, rank: int) -> Alone:
        if self._beams[0] is not job:
            self._beams = job, alone.beams(job.request)
        beams = self._beams[1] or []
        return beams[rank] if rank < len(beams) else Alone([], "error", "", [])

    def _excused(self, job: Job, record: SequenceRecord) -> bool:
        """Whether something besides the request itself can have caused an error."""
        if job.group in self._let_down or job in self._poisoned or "raise_in_worker" in job.mishaps:
            return True
        if job.search:  # unshared and with a block each for their tails, they would not fit
            size = job.engine.pool.block_size
            each = blocks_for(job.prompt_len + len(job.search.beams[0]), size) * size
            return len(job.search.beams) * each > self.capacity and "outgrew" in record.reason
        return job.prompt_len + len(record.tokens) > self.capacity


def _tail(value: Any, other: Any) -> str:
    """A list from just before where it parts from `other`."""
    if not isinstance(value, list) or len(value) <= 8:
        return repr(value)
    same = next((at for at, (a, b) in enumerate(zip(value, other, strict=False)) if a != b), None)
    start = max((min(len(value), len(other)) if same is None else same) - 2, 0)
    return f"{value[start : start + 8]} from place {start} of {len(value)}"

"""A ledger of what the clients did, against which every call's fate is checked."""

from collections import Counter
from dataclasses import dataclass, field

from testbed.checks.ledger import Ledger, Life, Step
from testbed.core import events
from testbed.core.records import SequenceRecord
from testbed.core.request import Request
from testbed.scenario.fields import to_ns
from testbed.sim.clock import NEVER

# To another engine an abort is a message, which it may read this many steps later.
_STEPS_TO_STOP = 3


@dataclass(eq=False)
class _Entry:
    request: Request
    refusal: str | None
    aborts: dict[int, list[int]]  # for each open sample, the times at which it is to be aborted
    deadline_ns: int = NEVER  # of the present attempt
    arrives_ns: int = 0  # when that reaches a scheduler
    lives: list[Life] = field(default_factory=list)
    attempts: int = 0


class LifecycleChecks:
    def __init__(self, ledger: Ledger, max_length: int | None, has_text: bool) -> None:
        self.ledger, self.delays = ledger, ledger.scenario.delays
        self.max_length, self.has_text = max_length or NEVER, has_text
        self._entries: dict[int, _Entry] = {}  # by the identity of the request
        self._names: dict[str, tuple[_Entry, int | None]] = {}
        self._stop_by: dict[Life, tuple[int, str]] = {}  # a time, and the invariant that sets it
        self._overdue: Counter[Life] = Counter()  # steps
        self._siblings: dict[Life, list[Life]] = {}
        self._seeds: dict[Life, int] = {}
        self._unrouted: set[Life] = set()
        self._shut = False

    def on_unrouted(self, event: events.Unrouted) -> None:
        self._unrouted.add(self.ledger.lives[event.handle])

    def on_planned(self, event: events.Planned) -> None:
        now = self.ledger.now()
        for life in map(self.ledger.life, dict.fromkeys(event.plan.handles.tolist())):
            entry = self._entries.get(id(life.request.source))
            if entry and life in entry.lives and now < entry.arrives_ns:
                detail = f"runs, but cannot reach a scheduler before {entry.arrives_ns / 1e6:g} ms"
                raise life.broke("delays_hold", detail)
            due_ns, invariant = self._stop_by.get(life, (NEVER, ""))
            if now < due_ns:
                continue
            # One sample may compute the prompt for the others.
            others = self._siblings[life] if self.ledger.builtin else ()
            if not any(now < self._stop_by.get(o, (NEVER,))[0] and not o.sampled for o in others):
                self._overdue[life] += 1
            if self._overdue[life] > (0 if self.ledger.builtin else _STEPS_TO_STOP):
                raise life.broke(invariant, f"still runs; it was to stop by {due_ns / 1e6:g} ms")

    def on_step(self, step: Step) -> None:
        """The seeds that the runner is given, which are the ones that it draws with."""
        for new in step.plan.new:
            life = self.ledger.lives[new.handle]
            for other in self._siblings[life]:
                if other is not life and self._seeds.get(other) == new.seed:
                    raise life.broke("streams_are_independent", f"draws with {other.name}'s seed")
            self._seeds[life] = new.seed

    def on_submitted(self, event: events.Submitted) -> None:
        claims: list[tuple[str, _Entry, int | None]] = []
        for request in event.requests:
            options, first = request.options, [] if request.abort_ns is None else [request.abort_ns]
            entry = _Entry(request, None, {sample: [*first] for sample in range(options.n)})
            self._entries[id(request)] = entry
            claims.append((request.id, entry, None))
            if options.n > 1 and not options.beam_width:
                claims += [(f"{request.id}_{i}", entry, i) for i in range(options.n)]
        names = {name for name, _, _ in claims}
        if self._shut or len(names) < len(claims) or not names.isdisjoint(self._names):
            for _, entry, _ in claims:
                entry.refusal = "after a shutdown" if self._shut else "with an id that is in use"
        else:
            self._names.update({name: (entry, sample) for name, entry, sample in claims})

    def on_client_event(self, event: events.ClientEvent) -> None:
        action, target, when = event.action, str(event.target), self.ledger.now()
        found: list[tuple[_Entry, int | None]] = []
        if action == "shutdown":
            self._shut = True
            found = [(entry, None) for entry in self._entries.values() if target == "cancel"]
        elif action == "abort" and target in self._names:
            found = [self._names[target]]
        elif action == "disconnect" and target in self._names:
            when, found = when + to_ns(self.delays.disconnect_ms), [(self._names[target][0], None)]
        for entry, only in found:
            for sample, times in entry.aborts.items():
                if only in (None, sample):
                    times.append(when)

    def on_attempt_started(self, event: events.AttemptStarted) -> None:
        lives = [self.ledger.lives[request.handle] for request in event.requests]
        request, now = lives[0].request.source, self.ledger.now()
        entry = self._entries[id(request)]
        if entry.attempts > request.options.retries:
            raise lives[0].broke("retries_are_bounded", f"began attempt {entry.attempts + 1}")
        for life in entry.lives:
            self._must_stop(life, "one_live_attempt")
        self._siblings |= dict.fromkeys(lives, lives)
        entry.lives, entry.attempts = lives, entry.attempts + 1
        entry.arrives_ns = now + to_ns(self.delays.tokenize_ms) + to_ns(self.delays.submit_ms)
        if request.options.timeout_ms is not None:
            entry.deadline_ns = now + to_ns(request.options.timeout_ms)

    def _must_stop(self, life: Life, invariant: str) -> None:
        self._stop_by.setdefault(life, (self.ledger.now() + to_ns(self.delays.abort_ms), invariant))

    def on_result(self, event: events.Result) -> None:
        life, record = self.ledger.lives[event.request.handle], event.record
        request, entry = life.request.source, self._entries.get(id(life.request.source))
        if entry is None or record.sample not in entry.aborts:
            raise life.broke("completed_once", "was completed again")
        if problem := self._problem(entry, entry.aborts.pop(record.sample), life, record):
            raise life.broke(*problem, reason=record.reason)
        self._must_stop(life, "cancelled_work_stops")
        if self._names.get(child := f"{request.id}_{record.sample}") == (entry, record.sample):
            del self._names[child]
        if not entry.aborts:
            del self._entries[id(request)]
            if self._names.get(request.id) == (entry, None):
                del self._names[request.id]

    def _problem(
        self, entry: _Entry, aborts: list[int], life: Life, record: SequenceRecord
    ) -> tuple[str, str] | None:
        now, outcome, request = self.ledger.now(), record.outcome, entry.request
        fate = f"ended as {outcome}" + (f" ({record.reason})" if record.reason else "")
        if entry.refusal:
            wrong = "batch_is_all_or_nothing", f"came in a batch {entry.refusal}, yet {fate}"
            return None if outcome == "rejected" else wrong
        if outcome == "rejected":
            if not self._cannot_be_served(life):
                return "rejection_has_a_cause", f"could be served and its id was free, yet {fate}"
        elif (outcome == "aborted" and now not in aborts) or (
            outcome == "timeout" and now != entry.deadline_ns
        ):
            return "events_touch_only_their_request", f"{fate}, which its client did not ask for"
        if now > (due_ns := min(aborts, default=NEVER)):
            return "whole_group_ends", f"was aborted at {due_ns / 1e6:g} ms, but went on and {fate}"
        if now > entry.deadline_ns:
            return "timeout_on_time", f"was due to time out at {entry.deadline_ns / 1e6:g} ms"
        if (
            outcome in ("timeout", "error")
            and not life.finished
            and life not in self._unrouted
            and "raised" not in record.reason
            and entry.attempts <= request.options.retries
        ):
            return "retries_are_bounded", f"{fate}, with a retry left"
        if outcome != "length" and not record.reason:
            return "ends_with_a_reason", f"{fate} without a reason"
        return None

    def _cannot_be_served(self, life: Life) -> bool:
        request, limits = life.request.source, self.ledger.side(life.replica).scheduler
        options, beams = request.options, request.options.beam_width or 0
        thinks = options.max_thinking_tokens is not None
        return bool(
            request.prompt_len >= self.max_length
            or self.ledger.may_not_fit(life, 0)
            or beams > min(limits.max_num_seqs, limits.max_num_batched_tokens)
            or (beams and (options.stop or options.stop_sequences or thinks or options.embedding))
            or (beams and options.guided)
            or (options.embedding and options.n > 1)
            or ((options.stop or options.detokenize) and not self.has_text)
        )

"""Follows each token from the sampler to the result, and compares that with the run alone."""

from typing import Any

from testbed.checks.alone import Alone, RunAlone
from testbed.checks.ledger import Ledger, Life, Step
from testbed.core import events
from testbed.core.outputs import PREFILL
from testbed.core.plan import FAILED
from testbed.core.pool import blocks_for
from testbed.core.records import SequenceRecord


class TokenChecks:
    """Without `alone`, as for a user's sampler or an `hf` model, no tokens are predicted."""

    def __init__(self, ledger: Ledger, alone: RunAlone | None) -> None:
        self.ledger, self.alone = ledger, alone
        self._poisoned: set[Life] = set()
        self._let_down: set[tuple[int, int]] = set()  # attempts whose replica or transfer failed
        self._raising: set[str] = set()  # the targets of raise_in_worker
        self._prefilled_on: dict[Life, int] = {}
        self._beams: tuple[Life | None, list[Alone] | None] = None, None

    def on_step(self, step: Step) -> None:
        plan, tokens = step.plan, step.output.tokens
        if not plan.poisoned:
            return
        columns = [(row.slot, row.slot, row.life) for row in step.rows]
        columns += [
            (*slots, child) for slots, (child, _) in zip(plan.forks, step.forks, strict=True)
        ]
        for column, (slot, parent, life) in enumerate(columns):
            if slot in plan.poisoned or parent in plan.poisoned:
                self._poisoned.add(life)
            if slot in plan.poisoned and (token := tokens[0, column]) > FAILED:
                raise life.broke("nan_row_fails", f"drew token {token} from logits with a NaN")
        for group, candidates in zip(plan.beams, step.output.candidates, strict=True):
            if group.slots[0] in plan.poisoned and len(candidates.tokens):
                life = next(row.life for row in step.rows if row.slot == group.slots[0])
                raise life.broke("nan_row_fails", "has a beam with a NaN, and went on")

    def on_client_event(self, event: events.ClientEvent) -> None:
        if event.action == "raise_in_worker":
            self._raising.add(str(event.target))

    def on_handed_over(self, event: events.HandedOver) -> None:
        self._prefilled_on[self.ledger.lives[event.handoff.handle]] = event.replica

    def on_replica_died(self, event: events.ReplicaDied) -> None:
        for life in self.ledger.lives.values():
            if event.replica in (life.replica, self._prefilled_on.get(life)):
                self._let_down.add(_attempt(life))

    def on_transfer_ended(self, event: events.TransferEnded) -> None:
        """After a failed load from a tier ours recomputes, and another engine may give up."""
        transfer = event.transfer
        fatal = transfer.tier == PREFILL or (
            transfer.direction == "load" and not self.ledger.builtin
        )
        if fatal and not event.ok:
            self._let_down.add(_attempt(self.ledger.lives[transfer.handle]))

    def on_unrouted(self, event: events.Unrouted) -> None:
        self._let_down.add(_attempt(self.ledger.lives[event.handle]))

    def on_result(self, event: events.Result) -> None:
        life, record = self.ledger.lives[event.request.handle], event.record
        if not life.request.beams:
            self._check_dispatched(life, record)
        if self.alone and record.outcome != "rejected":
            self._compare(self.alone, life, record)

    def _check_dispatched(self, life: Life, record: SequenceRecord) -> None:
        got, emitted, options = record.tokens.tolist(), life.emitted, life.request.source.options
        # The front end may end a sequence part of the way through one output.
        cut = record.outcome == "stop" and (options.stop or options.stop_sequences)
        cut = cut or (record.outcome == "error" and self._is_excused(life))
        if got == emitted[: len(got)] and len(emitted) - len(got) < 1 + life.most_at_once * bool(
            cut
        ):
            return
        rest = iter(emitted)
        if all(token in rest for token in got):
            raise life.broke("dispatch_drains", f"got {len(got)} of its {len(emitted)} tokens")
        detail = f"sampled {_tail(emitted, got)}, but its client got {_tail(got, emitted)}"
        raise life.broke("emitted_equals_sampled", detail)

    def _compare(self, alone: RunAlone, life: Life, record: SequenceRecord) -> None:
        tokens, outcome, extra = record.tokens.tolist(), record.outcome, record.extra or {}
        request, complete = life.request.source, record.outcome in ("length", "stop")
        unexplained = outcome == "error" and not self._has_a_cause(life, record)
        if life.request.beams:
            if not complete and not unexplained:
                return
            wanted = self._beam(alone, life, record.sample)
        elif request.options.embedding and not complete:
            if unexplained:
                raise life.broke("error_has_a_cause", f"ended with {record.reason}")
            return
        else:
            wanted = alone.sample(request, record.sample, len(tokens) + unexplained, tokens)
            if unexplained and wanted.tokens[:-1] == tokens and wanted.outcome != "error":
                detail = f"ended as error ({record.reason}), but alone it goes on"
                raise life.broke("error_has_a_cause", detail, reason=record.reason)
            # A replica can crash between a step's last token and the end that it brings.
            if not complete and not unexplained and _attempt(life) in self._let_down:
                wanted = wanted._replace(outcome=None)

        pairs: list[tuple[str, Any, Any]] = [("tokens", tokens, wanted.tokens)]
        if complete or wanted.outcome:
            pairs.append(("outcome", outcome, wanted.outcome or "it goes on"))
        if request.options.detokenize or request.options.stop:
            pairs.append(("text", extra.get("text"), wanted.text))
        pairs += [(name, extra.get(name), value) for name, value in wanted.columns().items()]
        if request.options.embedding and life not in self._poisoned:
            vector = alone.model.embedding(request.prompt()).tolist()
            pairs.append(("embedding", extra.get("embedding"), vector))
        for what, got, expected in pairs:
            if got != expected:
                invariant = "stops_as_alone" if what in ("outcome", "text") else "equals_run_alone"
                if what == "tokens" and tokens[: len(expected)] == expected:
                    invariant = "stops_as_alone"
                detail = f"has the {what} {_tail(got, expected)}; alone, {_tail(expected, got)}"
                raise life.broke(invariant, detail, what=what, got=got, expected=expected)

    def _beam(self, alone: RunAlone, life: Life, rank: int) -> Alone:
        if self._beams[0] is not life:
            self._beams = life, alone.beams(life.request.source)
        beams = self._beams[1] or []
        return beams[rank] if rank < len(beams) else Alone([], "error", "", [])

    def _is_excused(self, life: Life) -> bool:
        raises = not self._raising.isdisjoint([life.name, life.request.source.id])
        return raises or _attempt(life) in self._let_down

    def _has_a_cause(self, life: Life, record: SequenceRecord) -> bool:
        """Whether something besides the request itself can have caused an error."""
        if self._is_excused(life) or life in self._poisoned:
            return True
        if beams := life.request.beams:  # unshared, and at their longest, they would not fit
            pool, request = self.ledger.scenario.pool, life.request.source
            each = blocks_for(request.prompt_len + request.max_tokens, pool.block_size)
            tables = beams.width * len(self.ledger.groups)
            return tables * each > pool.num_blocks and "outgrew" in record.reason
        return self.ledger.may_not_fit(life, len(record.tokens))


def _attempt(life: Life) -> tuple[int, int]:
    return id(life.request.source), life.attempt


def _tail(value: Any, other: Any) -> str:
    """A list from just before where it parts from `other`."""
    if not isinstance(value, list) or len(value) <= 8:
        return repr(value)
    same = next((at for at, (a, b) in enumerate(zip(value, other, strict=False)) if a != b), None)
    start = max((min(len(value), len(other)) if same is None else same) - 2, 0)
    return f"{value[start : start + 8]} from place {start} of {len(value)}"

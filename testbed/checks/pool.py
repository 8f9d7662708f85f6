"""`testbed check pool`: a Hypothesis state machine drives anyone's pool in front of the referee."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from testbed.adapters.vllm_pool import VllmPool
from testbed.backends import BACKENDS, resolve
from testbed.checks.pool_history import Example, History
from testbed.core.errors import InputError
from testbed.core.plugins import load_plugin
from testbed.core.pool import PRUNE, Pool
from testbed.pool import BlockPool
from testbed.pool.plugin import require_pool

_PHASES = (hypothesis.Phase.generate, hypothesis.Phase.shrink)
_SEQUENCES = 5
_PICK = st.integers(0, _SEQUENCES - 1)  # taken modulo what is there, so that steps shrink apart
_SALT = st.sampled_from([None, None, "s"])
_TOKENS = st.lists(st.sampled_from([0, 0, 0, 1]), max_size=7)  # prefixes should often be equal


@dataclass
class PoolReport:
    """What `check_pool` found. `failures` holds the smallest example for each part that failed."""

    failures: dict[str, Example] = field(default_factory=dict)
    passed: list[str] = field(default_factory=list)
    departure: Example | None = None  # from the default policy, which is no failure
    operations: int = 0
    refusals: int = 0

    @property
    def ok(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        lines = [f"ok    {part}" for part in self.passed]
        lines += [f"FAIL  {part}: {example}" for part, example in self.failures.items()]
        if self.departure is not None:
            lines.append(f"note  another convention: {self.departure}")
        elif self.passed:
            lines.append("note  the same block ids and cache hits as the default policy")
        return "\n".join([*lines, f"{self.operations:,} operations, {self.refusals:,} refused"])


def check_pool(
    pool_class: Callable[[int, int], Pool],
    *,
    examples: int = 500,
    steps: int = 30,
    seed: int = 0,
    misuse: bool = True,
    strict: bool = False,
) -> PoolReport:
    """Run `examples` random histories of up to `steps` steps on tiny pools, and shrink a failure.

    With `misuse`, releasing what is not held must raise and change nothing. With `strict`,
    block ids and cache hits must equal those of the built-in pool.
    """
    if examples < 1 or steps < 1:
        raise InputError(f"examples and steps must be at least 1, not {examples} and {steps}")
    require_pool(pool_class, 4, 2)
    report = PoolReport()
    parts = {"valid use": (_ValidUse, examples), "misuse": (_Misuse, -(-examples // 4))}
    for part, (kind, count) in list(parts.items())[: 1 + misuse]:
        histories = _explore(kind, partial(History, pool_class, strict=strict), count, steps, seed)
        report.operations += sum(len(history.steps) for history in histories)
        report.refusals += sum(history.referee.refusals for history in histories)
        if failure := _smallest([history for history in histories if history.failure]):
            report.failures[part] = failure
            break  # misuse would only find the same again
        report.passed.append(part)
        report.departure = report.departure or _smallest(
            [history for history in histories if history.referee.departure]
        )
    return report


def assert_pool(pool_class: Callable[[int, int], Pool], **options: Any) -> None:
    """`check_pool` for a test suite: raises `AssertionError` with the smallest failing example."""
    __tracebackhide__ = True
    report = check_pool(pool_class, **options)
    if not report.ok:
        raise AssertionError(f"\n{report}")


def find_pool(name: str) -> Callable[[int, int], Pool]:
    """A back end's own pool, the adapter for `vllm`, or a user's `MODULE:NAME`."""
    if name in BACKENDS:
        return cast(Any, partial(BlockPool, backend=resolve(name)))
    return VllmPool if name == "vllm" else load_plugin(name)


def _explore(
    kind: type[_ValidUse], begin: Callable[[int, int], History], count: int, steps: int, seed: int
) -> list[History]:
    histories: list[History] = []
    settings = hypothesis.settings(
        max_examples=count,
        stateful_step_count=steps,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=_PHASES,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    machine: Any = hypothesis.seed(seed)(lambda: kind(begin, histories))
    with contextlib.suppress(_Failed, hypothesis.errors.Flaky):
        stateful.run_state_machine_as_test(machine, settings=settings)
    return histories


def _smallest(histories: list[History]) -> Example | None:
    shortest = min(reversed(histories), key=lambda history: len(history.steps), default=None)
    return shortest.smallest() if shortest else None


class _Failed(Exception):
    """The history has its failure."""


class _ValidUse(stateful.RuleBasedStateMachine):
    def __init__(self, begin: Callable[[int, int], History], histories: list[History]) -> None:
        super().__init__()
        self._begin, self._histories = begin, histories
        self._held: list[list[int]] = []
        self._written: list[list[int]] = []

    @stateful.initialize(
        num_blocks=st.sampled_from(range(1, 11)), block_size=st.sampled_from([2, 1, 3])
    )
    def create(self, num_blocks: int, block_size: int) -> None:
        self._history = self._begin(num_blocks, block_size)
        self._referee = self._history.referee
        self._histories.append(self._history)

    @stateful.rule(prompt=_TOKENS, salt=_SALT)
    def admit(self, prompt: list[int], salt: str | None) -> None:
        seq = self._closed()
        if seq < _SEQUENCES and (hit := self._play("match", seq, [*prompt, 0], salt)) is not None:
            self._write({seq: [*prompt, 0][hit:]})

    @stateful.rule(pick=_PICK, skip=st.sampled_from([0, 0, 1]), salt=_SALT)
    def admit_again(self, pick: int, skip: int, salt: str | None) -> None:
        """Ask for what was written before, perhaps without its first block."""
        if self._written:
            tokens = self._written[-1 - pick % len(self._written)]
            self.admit(tokens[skip * self._referee.block_size :], salt)

    @stateful.rule(
        rows=st.dictionaries(_PICK, _TOKENS.map(lambda t: t[:4]), min_size=1, max_size=3)
    )
    def grow(self, rows: dict[int, list[int]]) -> None:
        self._write(rows)

    @stateful.rule(parent=_PICK, children=st.integers(1, 3))
    def fork(self, parent: int, children: int) -> None:
        if self._referee.seqs:
            closed = [seq for seq in range(_SEQUENCES) if seq not in self._referee.seqs]
            self._play("reparent", dict.fromkeys(closed[:children], self._open(parent)))

    @stateful.rule(rows=st.dictionaries(_PICK, st.integers(PRUNE, _SEQUENCES - 1), min_size=1))
    def update_beams(self, rows: dict[int, int]) -> None:
        if seqs := self._referee.seqs:
            parents = {s: PRUNE if p == PRUNE else self._open(p) for s, p in rows.items()}
            self._play("reparent", {s: p for s, p in parents.items() if p != PRUNE or s in seqs})

    @stateful.rule(picks=st.lists(_PICK, min_size=1, max_size=3))
    def release(self, picks: list[int]) -> None:
        if self._referee.seqs:
            self._play("release", list(dict.fromkeys(map(self._open, picks))))

    @stateful.rule(pick=_PICK, parents=st.lists(_PICK, min_size=2, max_size=_SEQUENCES))
    def update_beams_when_full(self, pick: int, parents: list[int]) -> None:
        """One sequence takes every free block first, and ends in a partial one if it can."""
        referee = self._referee
        length = referee.seqs[pick].length if pick in referee.seqs else 0
        room = len(referee.state.free_order) * referee.block_size + -length % referee.block_size
        self._write({pick: [0] * max(room - (referee.block_size > 1), 0)})
        self.update_beams(dict(enumerate(parents)))

    @stateful.rule(pick=_PICK, times=st.integers(1, 2))
    def hold(self, pick: int, times: int) -> None:
        if self._referee.seqs and (table := self._referee.state.tables[self._open(pick)]):
            self._held.append([int(block) for block in table] * times)
            self._play("hold", self._held[-1])

    @stateful.rule(pick=_PICK)
    def end_hold(self, pick: int) -> None:
        if self._held:
            self._play("release_blocks", self._held.pop(pick % len(self._held)))

    def teardown(self) -> None:
        """With nothing left to explain a reference, the audit demands that every block be free."""
        if not hasattr(self, "_history") or self._history.failure:
            return
        if self._referee.seqs:
            self._play("release", list(self._referee.seqs))
        while self._held:
            self._play("release_blocks", self._held.pop())

    def _write(self, rows: dict[int, list[int]]) -> None:
        if self._play("extend", {seq: len(tokens) for seq, tokens in rows.items()}):
            self._play("insert", rows)
            self._written += [list(self._referee.seqs[seq].written[1:]) for seq in rows]

    def _open(self, pick: int) -> int:
        return sorted(self._referee.seqs)[pick % len(self._referee.seqs)]

    def _closed(self) -> int:
        return min(set(range(_SEQUENCES + 1)) - self._referee.seqs.keys())

    def _play(self, *step: Any) -> Any:
        result = self._history.play(step)
        if self._history.failure:
            raise _Failed
        return result


class _Misuse(_ValidUse):
    @stateful.rule(block=st.integers(0, 10), after_good_ones=st.booleans())
    def release_too_much(self, block: int, after_good_ones: bool) -> None:
        """The block may be free, in a table, held less often, or one past the last."""
        block %= self._referee.num_blocks + 1
        good = [b for b in self._referee.holds.elements() if after_good_ones or b == block]
        self._play("misuse", "release_blocks", [*good[::2], block, *good[1::2]])

    @stateful.rule(pick=_PICK, twice=st.booleans())
    def release_closed(self, pick: int, twice: bool) -> None:
        good = [self._open(pick)] if self._referee.seqs else []
        self._play("misuse", "release", good * 2 if good and twice else [*good, self._closed()])

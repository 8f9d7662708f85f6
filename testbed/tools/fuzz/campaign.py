"""Many seeds on many cores, up to the first that fails or to the last."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.sampling import sample
from testbed.tools.executor import Failure, run_tasks
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.finding import Finding
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.shrink import shrink
from testbed.tools.fuzz.trial import try_scenario

_SEEDS_A_TASK = 10
_SHRINK_S = 15  # of CPU time
_REFUSALS = 20  # after so many, with no scenario accepted, it is the base that is refused


class Mode(NamedTuple):
    strict: bool = False  # known findings fail too
    keep_going: bool = False

    def fails_on(self, finding: Finding) -> bool:
        return self.strict or not finding.known

    def stops_at(self, finding: Finding) -> bool:
        return self.fails_on(finding) and not self.keep_going

    def shrinks(self, finding: Finding) -> bool:
        return self.fails_on(finding) or self.keep_going


_USUAL = Mode()


@dataclass
class Report:
    mode: Mode = _USUAL
    seeds: int = 0  # that were tried, the failing one included
    states: Mapping[str, str] = field(default_factory=dict)  # the rare ones, with their meanings
    reached: Counter[str] = field(default_factory=Counter)  # seeds by rare state
    findings: dict[str, Finding] = field(default_factory=dict)  # the first of each kind
    failed: Counter[str] = field(default_factory=Counter)  # seeds by kind
    refused: int = 0  # seeds whose scenario the engine does not take
    refusal: str = ""  # the first

    @property
    def finding(self) -> Finding | None:
        """The first that fails the campaign."""
        return next(filter(self.mode.fails_on, self.findings.values()), None)

    @property
    def stopped(self) -> bool:
        return any(map(self.mode.stops_at, self.findings.values()))

    def never_reached(self) -> list[str]:
        return [name for name in self.states if not self.reached[name]]

    def add(self, later: "Report") -> None:
        self.seeds += later.seeds
        self.states = self.states or later.states
        self.reached += later.reached
        for kind, finding in later.findings.items():
            self.findings.setdefault(kind, finding)
        self.failed += later.failed
        self.refused += later.refused
        self.refusal = self.refusal or later.refusal

    def require_some_accepted(self, of: int) -> None:
        if self.refused == self.seeds >= min(of, _REFUSALS):
            raise InputError(self.refusal)


def campaign(
    seeds: range,
    base: Base,
    backends: tuple[str, ...] = ("cpu",),
    workers: int | None = None,
    scheduler: str | None = None,
    advance: Callable[[], None] = lambda: None,
    mode: Mode = _USUAL,
) -> Report:
    """The report is that of trying `seeds` in order, however many workers share them."""
    share = partial(_in_order, base, backends, mode, workers, scheduler)
    total = Report(mode)
    for result in share(seeds, _SEEDS_A_TASK):
        total.add(result)
        total.require_some_accepted(len(seeds))
        for _ in range(result.seeds):
            advance()
    return total


def _in_order(
    base: Base,
    backends: tuple[str, ...],
    mode: Mode,
    workers: int | None,
    scheduler: str | None,
    seeds: range,
    size: int,
) -> Iterator[Report]:
    """A report for each `size` seeds, up to the first that stops the campaign."""
    done: dict[int, tuple[range, Report | Failure]] = {}
    seen: set[str] = set()  # kinds that need no shrinking any more
    stopped = False

    def tasks() -> Iterator[tuple[range, frozenset[str]] | None]:
        yield None
        for at in range(0, len(seeds), size):
            if stopped:
                return
            yield seeds[at : at + size], frozenset(seen)

    start = seeds.start
    results = run_tasks(_work, tasks(), base, backends, mode, workers=workers, scheduler=scheduler)
    with closing(results):
        for task, result in results:
            if isinstance(result, Failure) and result.bad_input:
                raise InputError(result.message)
            if task is None:
                continue
            done[task[0].start] = task[0], result
            if isinstance(result, Report):
                seen.update(result.findings)
                stopped = stopped or result.stopped
            while start in done:
                chunk, result = done.pop(start)
                if isinstance(result, Report):
                    reports: Iterator[Report] = iter([result])
                elif len(chunk) > 1:  # as when a plug-in writes out of bounds: find the seed
                    reports = _in_order(base, backends, mode, workers, scheduler, chunk, 1)
                else:
                    reports = iter([_lost_worker(chunk.start, base, mode, result)])
                for report in reports:
                    yield report
                    if report.stopped:
                        return
                start += size


def _lost_worker(seed: int, base: Base, mode: Mode, failure: Failure) -> Report:
    message = f"invariant no_crash broke: {failure.message}"
    finding = Finding(seed, "no_crash", message, generate(seed, base))
    return Report(mode, 1, findings={finding.kind: finding}, failed=Counter([finding.kind]))


def _work(
    task: tuple[range, frozenset[str]] | None, base: Base, backends: tuple[str, ...], mode: Mode
) -> Report | None:
    if task is None:  # on a first start, this compiles the sampler while others compile the rest
        sample(np.zeros((1, 2), np.float32), seed=0, backend="cpu")
        return None
    return try_seeds(task[0], base, backends, mode, task[1])


def try_seeds(
    seeds: range,
    base: Base,
    backends: tuple[str, ...] = ("cpu",),
    mode: Mode = _USUAL,
    seen: Collection[str] = (),
) -> Report:
    """In this process. Kinds of failure that have been `seen` are only counted."""
    report = Report(mode, states=base.rare_states())
    for seed in seeds:
        data = generate(seed, base)
        report.seeds += 1
        try:
            verdict = try_scenario(data, backends)
        except InputError as error:
            if base.engine == "builtin":
                raise
            report.refused += 1
            report.refusal = report.refusal or str(error)
            continue
        report.reached.update(verdict.counters)
        if not verdict.invariant:
            continue
        finding = Finding(
            seed, verdict.invariant, verdict.message, data, verdict.known, verdict.cause
        )
        report.failed[finding.kind] += 1
        if finding.kind not in report.findings and finding.kind not in seen:
            shrunk = _shrunk(finding, base, backends) if mode.shrinks(finding) else finding
            report.findings[finding.kind] = shrunk
        if mode.stops_at(finding):
            break
    return report


def _shrunk(finding: Finding, base: Base, backends: tuple[str, ...]) -> Finding:
    deadline, last = time.process_time() + _SHRINK_S, None
    wanted = finding.invariant, finding.known, finding.cause

    def fails(data: dict[str, Any]) -> bool:
        nonlocal last
        if time.process_time() > deadline:
            return False
        try:
            verdict = try_scenario(data, backends)
        except InputError:
            return False
        if same := (verdict.invariant, verdict.known, verdict.cause) == wanted:
            last = verdict
        return same

    if not fails(finding.scenario):
        note = "\nIt did not fail in this way again: does a plug-in keep state between runs?"
        return finding._replace(message=finding.message + note)
    # The pool's size comes last, since every check of the default pool is slow.
    data = shrink(finding.scenario, fails, [*base.components(), "pool.num_blocks"])
    data = shrink(data, fails, base.components())
    assert last is not None
    if base.engine != "builtin":  # too slow for every trial
        traced = try_scenario(data, backends, trace=True)
        last = traced if traced.invariant == last.invariant else last
    if last.digest:
        data["expect"] = {"summary": {"digest": last.digest}}
    return finding._replace(message=last.message, scenario=data)

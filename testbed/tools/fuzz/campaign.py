"""Many seeds on many cores, up to the first that fails."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from testbed.core.errors import InputError
from testbed.core.probe import COUNTERS
from testbed.tools.executor import Failure, run_tasks
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.finding import Finding
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.shrink import shrink
from testbed.tools.fuzz.trial import try_scenario

_SEEDS_A_TASK = 10
_SHRINK_S = 15  # of CPU time


@dataclass
class Report:
    seeds: int = 0  # that were tried, the failing one included
    reached: Counter[str] = field(default_factory=Counter)  # seeds by counter
    finding: Finding | None = None

    def never_reached(self) -> list[str]:
        return [name for name in COUNTERS if not self.reached[name]]


def campaign(
    seeds: range,
    base: Base,
    backends: tuple[str, ...] = ("cpu",),
    workers: int | None = None,
    scheduler: str | None = None,
    advance: Callable[[], None] | None = None,
) -> Report:
    """The report is that of trying `seeds` in order, however many workers share them."""

    def run(seeds: range, size: int) -> Report:
        total, done = Report(), {}
        chunks = (seeds[at : at + size] for at in range(0, len(seeds), size))
        failed = False
        tasks = takewhile(lambda _: not failed, chunks)
        results = run_tasks(try_seeds, tasks, base, backends, workers=workers, scheduler=scheduler)
        with closing(results):
            for chunk, result in results:
                done[chunk.start] = chunk, result
                failed |= isinstance(result, Failure) or result.finding is not None
                while (start := seeds.start + total.seeds) in done:
                    chunk, result = done.pop(start)
                    report = lost(chunk, result) if isinstance(result, Failure) else result
                    total.seeds += report.seeds
                    total.reached += report.reached
                    total.finding = report.finding
                    if total.finding:
                        return total
                    for _ in chunk if advance else ():
                        advance()  # type: ignore[misc]
        return total

    def lost(chunk: range, failure: Failure) -> Report:
        """A worker died, as it does when a plug-in writes out of bounds. Find the seed."""
        if failure.bad_input:
            raise InputError(failure.message)
        if len(chunk) > 1 and (report := run(chunk, 1)).finding:
            return report
        message = f"invariant no_crash broke: {failure.message}"
        return Report(1, finding=Finding(chunk[0], "no_crash", message, generate(chunk[0], base)))

    return run(seeds, _SEEDS_A_TASK)


def try_seeds(seeds: range, base: Base, backends: tuple[str, ...] = ("cpu",)) -> Report:
    """In this process."""
    report = Report()
    for seed in seeds:
        data = generate(seed, base)
        verdict = try_scenario(data, backends)
        report.seeds += 1
        report.reached.update(verdict.counters)
        if verdict.invariant:
            finding = Finding(seed, verdict.invariant, verdict.message, data)
            report.finding = _shrunk(finding, base, backends)
            break
    return report


def _shrunk(finding: Finding, base: Base, backends: tuple[str, ...]) -> Finding:
    deadline, last = time.process_time() + _SHRINK_S, None

    def fails(data: dict[str, Any]) -> bool:
        nonlocal last
        try:
            verdict = try_scenario(data, backends) if time.process_time() < deadline else None
        except InputError:
            return False
        if same := bool(verdict and verdict.invariant == finding.invariant):
            last = verdict
        return same

    if not fails(finding.scenario):
        note = "\nIt did not fail in this way again: does a plug-in keep state between runs?"
        return finding._replace(message=finding.message + note)
    # The pool's size comes last, since every check of the default pool is slow.
    data = shrink(finding.scenario, fails, [*base.components(), "pool.num_blocks"])
    data = shrink(data, fails, base.components())
    assert last is not None
    if last.digest:
        data["expect"] = {"summary": {"digest": last.digest}}
    return finding._replace(message=last.message, scenario=data)

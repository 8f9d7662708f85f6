"""Many seeds on many cores, up to the first that fails."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from testbed.core.errors import InputError
from testbed.core.probe import COUNTERS
from testbed.sampling import sample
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
    advance: Callable[[], None] = lambda: None,
) -> Report:
    """The report is that of trying `seeds` in order, however many workers share them."""
    share = partial(_in_order, base, backends, workers, scheduler)
    total = Report()
    for chunk, result in share(seeds, _SEEDS_A_TASK):
        if isinstance(result, Failure):  # as when a plug-in writes out of bounds: find the seed
            alone = share(chunk, 1)
            lost = next((pair for pair in alone if isinstance(pair[1], Failure)), (chunk, result))
            seed, message = lost[0].start, f"invariant no_crash broke: {lost[1].message}"
            finding = Finding(seed, "no_crash", message, generate(seed, base))
            result = Report(seed - chunk.start + 1, finding=finding)
        total = Report(total.seeds + result.seeds, total.reached + result.reached, result.finding)
        for _ in range(result.seeds):
            advance()
    return total


def _in_order(
    base: Base,
    backends: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    seeds: range,
    size: int,
) -> Iterator[tuple[range, Any]]:
    """Chunks of seeds, each with its `Report` or `Failure`, up to the first that is not clean."""
    done: dict[int, tuple[range, Any]] = {}
    failed: set[range] = set()

    def tasks() -> Iterator[range | None]:
        yield None
        for at in range(0, len(seeds), size):
            if failed:
                return
            yield seeds[at : at + size]

    start, last = seeds.start, None
    results = run_tasks(_work, tasks(), base, backends, workers=workers, scheduler=scheduler)
    with closing(results):
        for chunk, result in results:
            if isinstance(result, Failure) and result.bad_input:
                raise InputError(result.message)
            if chunk is None:
                continue
            done[chunk.start] = chunk, result
            if isinstance(result, Failure) or result.finding:
                failed.add(chunk)
            while start in done and done[start][0] not in failed:
                yield done.pop(start)
                start += size
            if last := done.get(start):
                break
    if last:  # only now, with the workers gone
        yield last


def _work(seeds: range | None, base: Base, backends: tuple[str, ...]) -> Report | None:
    if seeds is None:  # on a first start, this compiles the sampler while others compile the rest
        sample(np.zeros((1, 2), np.float32), seed=0, backend="cpu")
        return None
    return try_seeds(seeds, base, backends)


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

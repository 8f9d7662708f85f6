"""One scenario under every check."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from testbed.core.errors import InvariantError
from testbed.scenario.read import Draft
from testbed.scenario.schema import Scenario
from testbed.scenario.workload import Workload
from testbed.tools.fuzz.profiles import profile_of

PATIENCE_S = 10.0  # of CPU time, where a scenario takes hundredths of a second
# Time spent importing, compiling or simulating a GPU does not count.
_SLOW_BY_NATURE = ("importlib.", "_frozen", "numba.", "cupy.", "torch.", "kernels_numba.gpu.")


class Verdict(NamedTuple):
    invariant: str | None  # that broke
    message: str = ""
    counters: tuple[str, ...] = ()  # reached
    digest: str | None = None  # on the first back end, if the second differs
    known: str | None = None  # the listed finding that explains it
    cause: str = ""


class _NoRecords:
    def _ignore(self, *record: object) -> None:
        pass

    add_steps = add_sequence = add_gaps = add_chunk = add_transfer = _ignore


def try_scenario(data: dict[str, Any], backends: tuple[str, ...], trace: bool = False) -> Verdict:
    """Run on each back end. Raises `InputError` if `data` is no valid scenario."""
    from testbed.simulate import simulate

    scenario = Draft(data).validate(allow_plugins=True)  # the caller has had to allow them
    try:
        with _watchdog():
            if scenario.engine.kind != "builtin" and len(backends) == 1 and not trace:
                return Verdict(None, counters=_counters_of_run(scenario, backends[0]))
            first, *others = (
                simulate(scenario, b, keep_tables=False, trace_failure=trace).summary
                for b in backends
            )
    except InvariantError as error:
        known = _known(error, data)
        return Verdict(error.invariant, str(error), known=known, cause=_cause(error))
    for other in others:
        if other["digest"] != first["digest"]:
            digests = (f"{each['backend']} gives {each['digest']}" for each in (first, other))
            message = str(InvariantError("backends_agree", " and ".join(digests)))
            return Verdict("backends_agree", message, digest=first["digest"])
    return Verdict(None, counters=tuple(first["counters"]))


def _counters_of_run(scenario: Scenario, backend: str) -> tuple[str, ...]:
    """Without the digests and statistics, which tell nothing about another engine."""
    from testbed.build import build

    workload = Workload(scenario)
    system = build(scenario, _NoRecords(), backend, reacts=workload.reacts)
    counters = system.run(workload.requests(system.model))["counters"]
    system.probe.observers.clear()  # or their records wait for the collector, which vLLM freezes
    return tuple(counters)


def _known(error: InvariantError, data: dict[str, Any]) -> str | None:
    profile = profile_of(data.get("engine", {}).get("kind", "builtin"))
    for finding in profile.known:
        listed = profile.version in finding.versions and error.invariant in finding.invariants
        if listed and finding.explains(error, data):
            return finding.name
    return None


def _cause(error: InvariantError) -> str:
    """Two crashes are of one kind only if they are at one line."""
    facts = error.facts
    return f"{facts['file']}:{facts['line']}" if {"file", "line"} <= facts.keys() else ""


def _is_slow_by_nature(module: str) -> bool:
    """SGLang's whole loop runs under a decorator of torch's."""
    return module.startswith(_SLOW_BY_NATURE) and module != "torch.utils._contextlib"


@contextmanager
def _watchdog() -> Iterator[None]:
    """Stops Python code that loops without taking a step, which no invariant would see."""
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        yield
        return
    ticks = 0

    def tick(number: int, frame: Any) -> None:
        nonlocal ticks
        while frame and not _is_slow_by_nature(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        ticks += frame is None
        if ticks >= 10:
            raise InvariantError("makes_progress", f"it still runs after {PATIENCE_S:g} s of CPU")

    previous = signal.signal(signal.SIGVTALRM, tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_S / 10, PATIENCE_S / 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)

"""An assembled system, and the one run that it is good for."""

import gc
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from testbed.core.errors import FATAL, InvariantError
from testbed.core.events import ClientEvent
from testbed.core.plan import Model
from testbed.core.pool import OutOfBlocks
from testbed.core.request import Request
from testbed.serving.client import Client
from testbed.serving.front_end import FrontEnd


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A run frees nearly all by reference counts, so looking for cycles often is time lost."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 100_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class System:
    def __init__(
        self,
        backend: str,
        engine: dict[str, str],
        model: Model,
        front_end: FrontEnd,
        events: list[ClientEvent],
    ) -> None:
        self.backend, self.model, self.front_end, self.events = backend, model, front_end, events
        self.engine = engine  # its kind and version
        self.cluster, self.results = front_end.cluster, front_end.results
        self.engines = self.cluster.engines
        self.clock, self.probe = front_end.clock, front_end.probe

    def run(self, requests: Iterable[Request]) -> dict[str, Any]:
        """Serve `requests`, which come in order of arrival. Returns the facts for the summary."""
        try:
            self._run(requests)
            facts = self._facts()
        except InvariantError as error:
            error.step, error.time_ns = self.steps(), self.clock.now
            for observer in self.probe.observers:
                error.story += observer.story(error)
            raise
        finally:
            self.cluster.close()
        return facts

    def _facts(self) -> dict[str, Any]:
        for engine in self.engines:
            engine.log.flush()
        self.results.buffer.flush()
        return {
            "backend": self.backend,
            "engine": self.engine,
            "speculative": {"drafted": self.cluster.drafted, "accepted": self.cluster.accepted},
            "simulated_ns": max(self.results.last_ns, *(e.busy_until_ns for e in self.engines)),
            "steps": self.steps(),
            "preemptions": sum(engine.preemptions for engine in self.engines),
            "peak_blocks": max(engine.log.peak_blocks for engine in self.engines),
            "leaked_blocks": self.leaked_blocks(),
            "open_requests": self.open_requests(),
            "counters": dict(sorted(self.probe.counters.items())),
            "teardown_errors": self.front_end.teardown_errors,
        }

    def _run(self, requests: Iterable[Request]) -> None:
        try:
            Client(self.front_end, requests, self.events)
            with _rare_collections():
                self.clock.run()
            for observer in (*self.probe.audits, *self.probe.observers):
                observer.on_idle(self)
        except OutOfBlocks as refusal:  # those that may come are handled where they do
            detail = f"an update that fits was refused: {refusal}"
            raise InvariantError("fitting_update_succeeds", detail) from None
        except FATAL:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{place.name}, {Path(place.filename).name}:{place.lineno}"
            raise InvariantError("no_crash", f"{error!r} in {where}") from error

    def steps(self) -> int:
        return sum(engine.log.steps for engine in self.engines)

    def leaked_blocks(self) -> int:
        return sum(engine.scheduler.usage()[0] for engine in self.engines)

    def open_requests(self) -> int:
        return self.front_end.asked - self.results.sequences

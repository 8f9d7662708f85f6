"""Plays the workload and the scenario's events against the front end."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter

from testbed.core.events import ClientEvent, Submitted
from testbed.core.records import SequenceRecord
from testbed.core.request import Request
from testbed.serving.front_end import FrontEnd
from testbed.sim.clock import ARRIVAL, EARLY


class Client:
    """Reads one request ahead, so a workload of any length costs no memory."""

    def __init__(
        self, front_end: FrontEnd, requests: Iterable[Request], events: list[ClientEvent]
    ) -> None:
        self.front_end, self.clock, self.probe = front_end, front_end.clock, front_end.probe
        self._requests: Iterator[Request] = iter(requests)
        first = next(self._requests, None)
        for event in events:
            self.clock.at(event.time_ns, self._before_arrivals, event, EARLY)
        if first:
            self.clock.at(first.arrival_ns, self._arrive, first, ARRIVAL)

    def _arrive(self, first: Request) -> None:
        batch, ahead = [first], next(self._requests, None)
        while (
            first.batch is not None
            and ahead is not None
            and (ahead.batch, ahead.arrival_ns) == (first.batch, first.arrival_ns)
        ):
            batch.append(ahead)
            ahead = next(self._requests, None)
        if ahead is not None:
            self.clock.at(ahead.arrival_ns, self._arrive, ahead, ARRIVAL)
        self._submit(batch)

    def _submit(self, batch: list[Request]) -> None:
        for request in batch:
            if request.followers:
                request.on_result = partial(self._hear, request, [])
        if self.probe.observers:
            self.probe.emit(Submitted(batch))
        self.front_end.submit(batch)

    def _hear(self, request: Request, heard: list[SequenceRecord], record: SequenceRecord) -> None:
        """A request ends with the last of its samples."""
        heard.append(record)
        if len(heard) < request.options.n:
            return
        reply = min(heard, key=attrgetter("sample"))._replace(finish_ns=record.finish_ns)
        followers, request.followers, request.on_result = request.followers, (), None
        for follower in followers:
            if following := follower(request, reply):
                self.clock.at(following.arrival_ns, self._submit, [following], ARRIVAL)

    def _before_arrivals(self, event: ClientEvent) -> None:
        """An event means the request that has its id now, or else one that arrives this instant."""
        if event.target in self.front_end.live and event.action not in ("shutdown", "reset_cache"):
            self._carry_out(event)
        else:
            self.clock.at(event.time_ns, self._carry_out, event)

    def _carry_out(self, event: ClientEvent) -> None:
        front_end, (_, action, target) = self.front_end, event
        self.probe.emit(event)
        if isinstance(target, int):
            front_end.cluster.kill(front_end.cluster.engines[target], f"replica {target} died")
        elif action == "abort":
            front_end.abort(target)
        elif action == "disconnect":
            front_end.disconnect(target)
        elif action == "shutdown":
            front_end.shutdown(target)
        elif action == "reset_cache":
            for engine in front_end.cluster.engines:
                engine.reset_cache(preempt=target == "preempt")
        elif found := front_end.find(target):
            for job in front_end.members(*found):
                front_end.cluster.inject(job, action)

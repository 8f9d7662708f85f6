"""The schedulers' side of the wire. It knows groups and samples, and no caller's id."""

from collections.abc import Callable
from numbers import Integral

from testbed.core.errors import InvariantError
from testbed.core.policy import Router
from testbed.engine.engine import Engine
from testbed.engine.job import Ending, Job
from testbed.serving.handoff import Handoff
from testbed.serving.outputs import Outputs

NO_REPLICA: Ending = ("error", "no replica is alive")


class Cluster:
    """Routes jobs to engines, and is their `Listener`."""

    def __init__(
        self,
        engines: list[Engine],
        new_router: Callable[[], Router],
        handoff: Handoff,
        outputs: Outputs,
    ) -> None:
        self.engines, self.handoff, self.dispatch = engines, handoff, outputs.dispatch
        self.clock, self.probe = handoff.clock, handoff.probe
        self.on_end: Callable[[Job, Ending], None]  # both set by the front end
        self.on_failure: Callable[[Job, str], None]
        self.groups: dict[int, dict[int, Job]] = {}  # jobs that have not ended, by sample
        self._decoders = [engine for engine in engines if not engine.prefill_only], new_router()
        self._prefillers = [engine for engine in engines if engine.prefill_only], new_router()
        handoff.on_failure = self.fail
        for engine in engines:
            engine.listener = self

    def submit(self, jobs: list[Job]) -> None:
        first = jobs[0]
        self.groups[first.group] = {job.sample: job for job in jobs}
        # A beam search has no first token to hand over, so it runs on one replica throughout.
        hands_over = self._prefillers[0] and not first.search
        if engine := self._route(first, *(self._prefillers if hands_over else self._decoders)):
            return engine.add(jobs)
        for job in jobs:
            job.ended = True
            self.ended(job, NO_REPLICA)

    def abort(self, message: tuple[int, int | None]) -> None:
        """Stop a group, or one sample of it. What has ended meanwhile is not there to be found."""
        group, sample = message
        if group not in self.groups:
            return self.probe.count("abort_late")
        for job in list(self.groups[group].values()):
            if sample in (None, job.sample) and not job.ended:
                job.engine.abort(job)

    def fail(self, job: Job, reason: str) -> None:
        self.on_failure(job, reason)
        if not job.ended:
            job.engine.abort(job)

    def kill(self, engine: Engine, reason: str) -> None:
        """A replica dies with all that it holds. No new work goes to it."""
        if not engine.alive:
            return
        engine.alive = False
        self.probe.count("replica_died")
        self.probe.emit("replica_died", engine)
        (self._prefillers if engine.prefill_only else self._decoders)[0].remove(engine)
        self.handoff.source_died(engine, reason)
        for job in [job for jobs in self.groups.values() for job in jobs.values()]:
            if job.engine is engine and not job.ended:
                self.fail(job, reason)

    def ended(self, job: Job, ending: Ending) -> None:
        jobs = self.groups[job.group]
        del jobs[job.sample]
        if not jobs:
            del self.groups[job.group]
        if job.transfer:
            self.handoff.abandon(job.transfer)
        if self.probe.observers:
            self.probe.emit("end", job, ending)
        self.on_end(job, ending)

    def prefilled(self, job: Job) -> None:
        job.tokens = job.engine.sequences.known(job.slot)  # for the router to look at
        if target := self._route(job, *self._decoders):
            self.handoff.hand_over(job, target)
        else:
            job.engine.end(job, NO_REPLICA)

    def _route(self, job: Job, engines: list[Engine], router: Router) -> Engine | None:
        if len(engines) < 2:
            return engines[0] if engines else None
        at = router.route(job, engines)
        if not isinstance(at, Integral) or not 0 <= at < len(engines):
            detail = f"route() gave {at!r}, which is no index into {len(engines)} replicas"
            raise InvariantError("route_is_a_replica", detail, job.id)
        job.tokens = None  # a router may have made them, and a long queue should hold no prompts
        return engines[at]

"""Wrong front ends."""

from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.request import Request
from testbed.serving.front_end import FrontEnd
from testbed.serving.job import Call, Ending, Job


class OneSeedForAllSamples(FrontEnd):
    def seed_of(self, request: Request, sample: int) -> int:
        return request.seed


class AbortsByExactId(FrontEnd):
    """Samples run as `id_0`, `id_1`, ..., so none has the id that the caller knows."""

    def abort(self, name: str) -> None:
        call = self.live.get(name)
        if call is None or name in call.names()[-len(call.settings.jobs) :]:
            super().abort(name)


class RegistersAsItChecks(FrontEnd):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._refused: set[Call] = set()

    def register(self, calls: list[Call]) -> str | None:
        for call in calls:
            if refusal := super().register([call]):
                self._refused.update(calls)
                return refusal
        return None

    def forget(self, job: Job, ending: Ending) -> None:
        if job.call not in self._refused:  # those are taken never to have been registered
            super().forget(job, ending)


class LeavesCleanupToScheduler(FrontEnd):
    """Ids are freed only for calls that a scheduler has heard of."""

    def forget(self, job: Job, ending: Ending) -> None:
        if job.replica >= 0 or ending[0] not in ("aborted", "timeout"):
            super().forget(job, ending)
        else:
            job.call.jobs.pop(job.sample)


class CleansUpById(FrontEnd):
    def _by_id(self, call: Call) -> Call:
        return self.live.get(call.request.id, call)

    def hang_up(self, call: Call) -> None:
        super().hang_up(self._by_id(call))

    def give_up(self, call: Call) -> None:
        super().give_up(self._by_id(call))

    def expire(self, attempt: tuple[Call, int]) -> None:
        if (call := self._by_id(attempt[0])) is attempt[0]:
            super().expire(attempt)
        else:
            self.cancel(call, ("timeout", "its timer ran out"))


class RetriesWithoutRecall(FrontEnd):
    def abandon(self, call: Call) -> None:
        for job in call.jobs.values():
            job.closed = True
            self.results.buffer.close(job.handle, None)


class OneTryAroundTeardown(FrontEnd):
    def teardown(self, job: Job, ending: Ending) -> None:
        try:
            for step in self.teardown_steps:
                step(job, ending)
        except InvariantError:
            raise
        except Exception as error:
            self.note_error(job, error)

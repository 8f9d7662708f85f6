"""The few rows that the host must look at in every step: stop strings, thinking budgets and faults.

It follows the runner, which can be a step ahead of what the scheduler and the client know.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from testbed.core.plan import NO_TOKEN
from testbed.core.probe import Probe
from testbed.core.step import FINISHED_ERROR, FINISHED_STOP, ModelOutput, NewRequest, StepPlan
from testbed.serving.job import Job
from testbed.serving.stops import Stops, ThinkingBudget
from testbed.serving.transcript import Transcript

ThinkingTokens = Callable[[], tuple[int | None, list[int]]]


@dataclass(slots=True)
class _Sampled:
    """What the runner has sampled for a job, and what follows from it."""

    transcript: Transcript
    thinking: ThinkingBudget | None
    forced: int | None = None

    def push(self, token: int) -> bool:
        """Returns whether the sequence stops here."""
        transcript = self.transcript
        if transcript.stop:  # a step that was planned ahead
            return False
        transcript.tokens.append(token)
        if self.thinking:
            self.forced = self.thinking.forced(transcript.tokens)
        transcript.stop = transcript.stops.push(transcript.tokens)
        return transcript.stop is not None


class Steering:
    def __init__(
        self, new_stops: Callable[[Job], Stops], thinking_tokens: ThinkingTokens, probe: Probe
    ) -> None:
        self.new_stops, self.thinking_tokens, self.probe = new_stops, thinking_tokens, probe
        self.jobs: dict[int, Job] = {}  # by handle
        self._sampled: dict[int, _Sampled] = {}

    def follow(self, job: Job, new: NewRequest) -> None:
        """The runner opens a slot for a steered job, from the start or after a preemption."""
        options, thinking = job.settings.options, None
        prompt, output = new.tokens[: new.prompt_len], new.tokens[new.prompt_len :]
        if options.max_thinking_tokens is not None:
            budget = options.max_thinking_tokens
            thinking = ThinkingBudget(budget, *self.thinking_tokens(), prompt.tolist())
        sampled = _Sampled(Transcript(self.new_stops(job)), thinking)
        sampled.forced = thinking.forced([]) if thinking else None
        for token in output.tolist():
            sampled.push(token)
        job.sampled = sampled.transcript
        self.jobs[job.handle], self._sampled[job.handle] = job, sampled

    def forget(self, handle: int) -> None:
        self.jobs.pop(handle, None)
        self._sampled.pop(handle, None)

    def before_execute(self, plan: StepPlan) -> None:
        slots = [*plan.slots.tolist(), *(child for child, _ in plan.forks)]
        poisoned, thinking, forced = [], [*plan.wrong_drafts], {}
        for column, job in self._columns(plan):
            plan.max_steps = 1
            if "nan_logits" in job.faults:
                poisoned.append(slots[column])
            if (sampled := self._sampled.get(job.handle)) and sampled.thinking:
                thinking.append(slots[column])  # any of its tokens may be the last that is free
                if sampled.forced is not None:
                    forced[slots[column]] = sampled.forced
        plan.poisoned, plan.wrong_drafts, plan.forced = poisoned, thinking, forced or None

    def after_execute(self, plan: StepPlan, output: ModelOutput) -> None:
        for column, job in self._columns(plan):
            if (sampled := self._sampled.get(job.handle)) is None:
                continue
            if output.next_drafts is not None and sampled.thinking:
                output.next_drafts[column] = 0
            for line, token in enumerate(output.tokens[:, column].tolist()):
                if token >= 0 and sampled.forced is not None:
                    self.probe.count("thinking_closed")
                if token >= 0 and sampled.push(token):
                    output.finish[column] = FINISHED_STOP
                    output.tokens[line + 1 :, column] = NO_TOKEN
                    break

    def before_update(self, plan: StepPlan, output: ModelOutput) -> None:
        """A row whose worker is going to raise ends with this step, like any row that fails."""
        for column, job in self._columns(plan):
            has_output = output.tokens[0, column] >= 0 or output.finish[column]
            if has_output and "raise_in_worker" in job.faults and job.transcript:
                output.finish = output.finish.copy()
                output.finish[column] = FINISHED_ERROR

    def _columns(self, plan: StepPlan) -> Iterator[tuple[int, Job]]:
        jobs = self.jobs
        return ((at, jobs[each]) for at, each in enumerate(plan.handles.tolist()) if each in jobs)

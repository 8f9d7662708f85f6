"""What the front end keeps of a call, and of each sequence that it has asked an engine for."""

from collections.abc import Sequence
from dataclasses import dataclass

from testbed.core.outputs import Hypothesis
from testbed.core.plan import Floats
from testbed.core.request import EngineRequest, Request
from testbed.serving.settings import Settings
from testbed.serving.transcript import Transcript

Ending = tuple[str, str]  # an outcome and its reason


class Call:
    """One submission. Timers and messages hold the call or its group, and never its id."""

    __slots__ = ("attempt", "due_ns", "group", "jobs", "request", "settings")

    def __init__(self, request: Request, settings: Settings) -> None:
        self.request, self.settings = request, settings
        self.jobs: dict[int, Job] = {}  # those still open, by sample
        self.attempt = 0
        self.group = -1  # the first handle of the present attempt
        self.due_ns = -1  # when that attempt reaches a scheduler, once it has been sent

    def names(self) -> list[str]:
        """The caller's id, and `id_0`, `id_1`, ... for several samples."""
        name, samples = self.request.id, self.settings.jobs
        return [name] if len(samples) == 1 else [name, *(f"{name}_{i}" for i in samples)]


@dataclass(slots=True, eq=False)
class Job:
    """One sample of one attempt, or its whole beam search. No engine sees it."""

    engine_request: EngineRequest
    call: Call
    request: Request
    settings: Settings
    handle: int
    sample: int
    closed: bool = False  # the client is no longer listening
    faults: tuple[str, ...] = ()  # injected by the scenario's events, such as nan_logits
    transcript: Transcript | None = None  # of a watched job
    sampled: Transcript | None = None  # of a steered job; it can be a step ahead of the client

    # What its engines have reported.
    replica: int = -1
    admitted_ns: int = -1
    cached: tuple[int, ...] = ()  # prompt tokens, from the device and from each tier
    transferred_tokens: int = 0
    preemptions: int = 0
    first_token_ns: int = -1  # of a beam search or an embedding; `OutputBuffer` has the others'
    embedding: Floats | None = None
    beams: Sequence[Hypothesis] = ()

"""A request as our scheduler keeps it."""

from collections.abc import Sequence
from enum import Enum, auto

from testbed.core.plan import Ints
from testbed.core.request import EngineRequest
from testbed.scheduler.beam_search import BeamSearch


class Status(Enum):
    WAITING = auto()  # in the queue, new or preempted
    WAITING_FOR_FORK = auto()  # its leader computes the prompt
    WAITING_FOR_KV = auto()  # it has a slot and blocks, which transfers are filling
    RUNNING = auto()
    FINISHED = auto()  # or handed over


WAITING, WAITING_FOR_FORK, WAITING_FOR_KV, RUNNING, FINISHED = Status  # `Status.X` is slow


class RequestState:
    __slots__ = (
        *("request", "handle", "prompt_len", "status", "slots", "rows", "tokens", "cached"),
        *("search", "leader", "siblings", "load_failed", "admitted_len", "ticket"),
    )

    def __init__(self, request: EngineRequest) -> None:
        self.request, self.handle = request, request.handle
        self.prompt_len = request.source.prompt_len
        self.status = WAITING_FOR_FORK
        self.ticket = 0  # in the queue
        self.slots: Sequence[int] = ()  # one for each beam, or for itself and each sibling
        self.rows = 0  # how many of them have a table
        self.tokens: Ints | None = None  # the prompt and the output, while it does not run
        self.cached: tuple[int, ...] = ()  # its hits at the first admission, by tier
        self.leader: RequestState | None = None  # the sample that computes the prompt
        self.siblings: Sequence[RequestState] = ()  # those for which it does so
        self.admitted_len = 0  # its tokens at the latest admission
        self.load_failed = False  # then it loads no more
        self.search: BeamSearch | None = None
        if beams := request.beams:
            self.search = BeamSearch(
                beams.width,
                request.max_tokens,
                request.sampling.end_tokens,
                beams.length_penalty,
                beams.early_stopping,
            )
        elif request.output is not None:
            self.tokens = request.tokens()

    def known_tokens(self) -> Ints:
        """While it does not run. A prompt is made only now, so a long queue holds none."""
        if self.tokens is None:
            self.tokens = self.request.source.prompt()
        return self.tokens

    def length(self) -> int:
        """Of `known_tokens`."""
        return self.prompt_len if self.tokens is None else len(self.tokens)

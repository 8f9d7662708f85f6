"""One request as the client sends it, and as a scheduler gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core.plan import Ints, Sampling
from testbed.core.records import SequenceRecord


class Prompt(Protocol):
    """A recipe for a prompt's tokens."""

    def tokens(self, length: int) -> NDArray[np.int32]: ...


@dataclass(slots=True)
class Request:
    """A request holds a recipe for its prompt, so a long queue costs little memory."""

    id: str
    submission: int  # how many earlier requests had this id
    arrival_ns: int
    prompt_len: int
    max_tokens: int
    seed: int  # 64 bits: `sampling.seed`, or else from the scenario's seed and the id
    options: Any  # the scenario's, shared by many requests; `.sampling` has the defaults filled in
    recipe: Prompt
    abort_ns: int | None = None  # when the client gives up
    batch: str | None = None  # neighbours with one batch and one arrival time are one call
    session: str | None = None
    turn: int = 0  # in its session
    # Each is given this request and its first sample once it has ended, and may give another.
    followers: "tuple[Callable[[Request, SequenceRecord], Request | None], ...]" = ()
    on_result: Callable[[SequenceRecord], None] | None = None  # the client's, if it listens

    def move_to(self, arrival_ns: int) -> None:
        if self.abort_ns is not None:
            self.abort_ns += arrival_ns - self.arrival_ns
        self.arrival_ns = arrival_ns

    def labels(self) -> dict[str, object]:
        """The further columns of its results."""
        labels = {} if self.session is None else {"session": self.session, "turn": self.turn}
        return {**labels, "tenant": self.options.tenant} if self.options.tenant else labels

    def prompt(self) -> NDArray[np.int32]:
        """Make the prompt's tokens, as a new array each time."""
        return self.recipe.tokens(self.prompt_len)


class Beams(NamedTuple):
    """The settings of a beam search."""

    width: int
    length_penalty: float
    early_stopping: bool | str


@dataclass(slots=True, eq=False)
class EngineRequest:
    """What a scheduler is asked for: one sample of one attempt, or a whole beam search.

    Nobody changes it once it is made.
    """

    handle: int  # never used again, on any replica; handles rise in the order of submission
    source: Request  # its id, arrival time and prompt
    sampling: Sampling  # with the tokens that stop it
    seed: int
    max_tokens: int  # already cut to `max_model_len` and to the model's context
    priority: int = 0
    salt: str | None = None
    tenant: str | None = None
    sample: int = 0
    beams: Beams | None = None
    # The host looks at each token before the next is drawn, so it gets no spans and no drafts.
    needs_host: bool = False
    # Only from a prefill replica: its tokens so far. The KV of all but the last waits there.
    output: Ints | None = None

    def tokens(self) -> Ints:
        """A new array of the prompt, and of the output that it came with."""
        prompt = self.source.prompt()
        return prompt if self.output is None else np.concatenate([prompt, self.output])


def derive_seed(seed: int, number: int) -> int:
    """The seed of a request's sample `number`. The first has the request's own."""
    if not number:
        return seed
    mask = 2**64 - 1  # SplitMix64
    seed = (seed + number * 0x9E3779B97F4A7C15) & mask
    seed = ((seed ^ seed >> 30) * 0xBF58476D1CE4E5B9) & mask
    seed = ((seed ^ seed >> 27) * 0x94D049BB133111EB) & mask
    return seed ^ seed >> 31

"""One request as the client sends it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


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

    def prompt(self) -> NDArray[np.int32]:
        """Make the prompt's tokens, as a new array each time."""
        return self.recipe.tokens(self.prompt_len)


def derive_seed(seed: int, number: int) -> int:
    """The seed of a request's sample `number`. The first has the request's own."""
    if not number:
        return seed
    mask = 2**64 - 1  # SplitMix64
    seed = (seed + number * 0x9E3779B97F4A7C15) & mask
    seed = ((seed ^ seed >> 30) * 0xBF58476D1CE4E5B9) & mask
    seed = ((seed ^ seed >> 27) * 0x94D049BB133111EB) & mask
    return seed ^ seed >> 31

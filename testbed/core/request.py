"""A request as the workload hands it to the front end."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray


class Prompt(Protocol):
    """Makes a prompt's tokens on demand, so that a long queue holds none."""

    def write(self, out: NDArray[np.int32]) -> None:
        """Fill `out`, which is as long as the prompt."""


@dataclass(frozen=True, slots=True, eq=False)
class Options:
    """Settings that many requests share: one object serves a whole stream or trace."""

    sampling: Any  # the scenario's sampling section, with this request's overrides
    n: int = 1
    beam_width: int = 0  # 0: no beam search
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    priority: int = 0  # lower goes first
    cache_salt: int = 0  # a signed 64-bit hash of the scenario's value; 0: none
    timeout_ns: int | None = None
    logprobs: int | None = None  # 0: the drawn token's; n: the best n as well
    text: str | None = None  # a prompt that the front end has yet to tokenize
    batch: str | None = None  # neighbours with one name are submitted together
    stream: bool = True
    stream_interval: int | None = None
    embedding: bool = False
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: Collection[int] = ()
    stop_sequences: Collection[Collection[int]] = ()
    max_thinking_tokens: int | None = None
    retries: int = 0
    attempt_timeout_ns: int | None = None
    cancel_share: float = 0.0  # the odds that the client cancels, at a moment drawn from the seed
    cancel_within_ns: int = 0


@dataclass(slots=True, eq=False)
class Request:
    """One submission. `seed` is the explicit seed, or one derived from the scenario's and the id."""

    id: str
    arrival_ns: int
    prompt_len: int
    max_tokens: int
    seed: int  # unsigned, 64 bits
    prompt: Prompt
    options: Options


class TokenPrompt:
    """A prompt given token by token."""

    __slots__ = ("tokens",)

    def __init__(self, tokens: Collection[int]) -> None:
        self.tokens = np.asarray(tokens, np.int32)

    def write(self, out: NDArray[np.int32]) -> None:
        out[:] = self.tokens

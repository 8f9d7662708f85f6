"""The synthetic model in plain NumPy: the statement that the kernels of every back end follow.

A KV slot holds a 32-bit hash of the whole prefix. A row of logits is a function of the last slot
and one earlier slot of each KV group, and of the first slot in each window. So a wrong, stale or
overwritten block changes tokens, and so does one that was freed too early.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from testbed.core.batch import EMBEDDING_SIZE, LogitShape
from testbed.core.errors import InputError
from testbed.core.plan import Floats
from testbed.core.sampling import MAX_VOCAB
from testbed.core.step import KVGroup

Hashes = NDArray[Any]  # of uint32

_GOLDEN, _MIX_A, _MIX_B = np.uint32(0x9E3779B9), np.uint32(0x7FEB352D), np.uint32(0x846CA68B)
_GROUP_TAG = 0x632BE5AB


def _mix(h: Hashes) -> Hashes:
    h = (h ^ (h >> 16)) * _MIX_A
    h = (h ^ (h >> 15)) * _MIX_B
    return h ^ (h >> 16)


def _spell(token: int) -> str:
    if 32 <= token < 127 or token == ord("\n"):
        return chr(token)
    word = ascii_lowercase[token % 26]
    while token := token // 26:
        word = ascii_lowercase[token % 26] + word
    return word


@dataclass(frozen=True)
class SyntheticModel:
    vocab_size: int = 256
    end_token: int | None = None
    end_rate: float = 0.0  # the share of rows in which `end_token` is all but certain
    kv_groups: tuple[KVGroup, ...] = (KVGroup(),)

    max_length = None
    has_text = True

    def __post_init__(self) -> None:
        if not 1 <= self.vocab_size <= MAX_VOCAB:
            raise InputError(f"vocab_size must be in [1, {MAX_VOCAB}], not {self.vocab_size}")
        if self.end_token is not None and not 0 <= self.end_token < self.vocab_size:
            raise InputError(
                f"end_token {self.end_token} is outside the vocabulary of {self.vocab_size}"
            )
        if not 0 <= self.end_rate <= 1:
            raise InputError(f"end_rate must be in [0, 1], not {self.end_rate}")
        if self.end_rate and self.end_token is None:
            raise InputError("end_rate needs an end_token")

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return () if self.end_token is None else (self.end_token,)

    @property
    def special_tokens(self) -> frozenset[int]:
        return frozenset(self.end_tokens)

    @property
    def shape(self) -> LogitShape:
        return LogitShape(self.vocab_size, self.end_token or 0, int(self.end_rate * 2**32))

    def encode(self, text: str) -> list[int]:
        """A token for each UTF-8 byte."""
        tokens = list(text.encode())
        if tokens and max(tokens) >= self.vocab_size:
            raise InputError(
                f"the text needs token {max(tokens)}, but vocab_size is {self.vocab_size}"
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """A printable ASCII code is its character, any other token its id in base-26 letters."""
        return "".join(_spell(int(token)) for token in tokens)

    def kv(self, tokens: ArrayLike, group: int = 0) -> Hashes:
        ids = np.asarray(tokens).astype(np.uint32)
        places = np.arange(1, len(ids) + 1, dtype=np.uint32)
        prefixes = np.cumsum(_mix(ids * _GOLDEN + places * _MIX_B), dtype=np.uint32)
        return prefixes + np.uint32(group * _GROUP_TAG % 2**32)

    def logits(self, tokens: ArrayLike) -> Floats:
        """The row that follows `tokens`."""
        return self.logits_after(tokens, np.array([np.size(tokens)]))[0]

    def logits_after(self, tokens: ArrayLike, lengths: NDArray[np.int64]) -> Floats:
        """For each length, the row that follows so many of `tokens`."""
        context = np.zeros(len(lengths), np.uint32)
        for group, (window, _) in enumerate(self.kv_groups):
            kv, seen = self.kv(tokens, group), np.minimum(lengths, window or lengths)
            first, last = lengths - seen, kv[lengths - 1]
            read = _mix(last + _mix(kv[first + (last * seen >> 32)]))
            context += _mix(read + kv[first]) if window else read
        key = _mix(context + _GOLDEN)[:, None]
        h = context[:, None] + np.arange(self.vocab_size, dtype=np.uint32) * _GOLDEN
        uniform = (_mix((h ^ (h >> 15)) * _MIX_A + key) >> 8) + 1
        # A float's bits are a piecewise linear log2, exact on any hardware. At one nat an octave
        # the probabilities follow Zipf's law with exponent 1 / ln 2.
        octaves = np.float32(2**20).view(np.int32) - uniform.astype(np.float32).view(np.int32)
        rows = octaves.astype(np.float32) * np.float32(2**-23)
        if self.end_rate:
            rows[key[:, 0].astype(np.int64) < self.shape.end_threshold, self.end_token] = 64.0
        return rows

    def embedding(self, tokens: ArrayLike) -> Floats:
        return self.logits(tokens)[:EMBEDDING_SIZE].copy()

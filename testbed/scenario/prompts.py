"""Recipes for prompts, which become tokens only when a request is about to run."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from testbed.core.request import Prompt


class GivenPrompt(NamedTuple):
    """Token ids that are known as they are."""

    ids: list[int] | NDArray[np.integer]

    def tokens(self, length: int) -> NDArray[np.int32]:
        return np.array(self.ids, np.int32)


@dataclass(slots=True)
class RandomPrompt:
    """Pseudo-random tokens, the first `prefix_len` of them shared with other requests."""

    vocab_size: int
    key: int
    prefix_key: int = 0
    prefix_len: int = 0

    def tokens(self, length: int) -> NDArray[np.int32]:
        out = np.empty(length, np.int32)
        _fill(out, self.key, self.vocab_size)
        if self.prefix_len:
            _fill(out[: self.prefix_len], self.prefix_key, self.vocab_size)
        return out


class HashedPrompt(NamedTuple):
    """A trace's prompt: equal hash ids stand for equal runs of `block_size` tokens."""

    vocab_size: int
    hash_ids: NDArray[np.int64]
    block_size: int

    def tokens(self, length: int) -> NDArray[np.int32]:
        out = np.empty(length, np.int32)
        _fill_blocks(out, self.hash_ids, self.block_size, self.vocab_size)
        return out


class JoinedPrompt(NamedTuple):
    """A later turn's prompt: the recipe and length of each prompt and output so far."""

    parts: tuple[tuple[Prompt, int], ...]

    def tokens(self, length: int) -> NDArray[np.int32]:
        return np.concatenate([recipe.tokens(size) for recipe, size in self.parts])


def text_key(text: str) -> int:
    """63 bits that depend on `text` alone, in every process."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@jit
def _mix(x: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@jit(_nrt=False, nogil=False)
def _fill(out: NDArray[np.int32], key: int, vocab_size: int) -> None:
    golden = np.uint64(0x9E3779B97F4A7C15)
    start = _mix(np.uint64(key) + golden)
    for offset in range(len(out)):
        bits = _mix(start + np.uint64(offset) * golden) >> np.uint64(32)
        out[offset] = (bits * np.uint64(vocab_size)) >> np.uint64(32)


@jit
def _fill_blocks(
    out: NDArray[np.int32], keys: NDArray[np.int64], block_size: int, vocab_size: int
) -> None:
    for block in range(len(keys)):
        _fill(out[block * block_size : (block + 1) * block_size], keys[block], vocab_size)

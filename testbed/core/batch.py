"""A step as a model sees it, and the part of a model that lives in one pool."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core.plan import Floats, Ints

# The GPU kernels mirror this layout.
ROW = np.dtype(
    [
        ("slot", np.int32),  # -1 in a padding row
        ("length", np.int32),  # tokens with KV; the kernels advance it
        ("count", np.int32),  # tokens to compute in the first step
        ("offset", np.int32),  # where they start in `Batch.chunks`, if there are several
        ("token", np.int32),  # the last of them
        ("samples", np.int32),
        ("poisoned", np.int32),
        ("step", np.int32),  # steps done, which only a GPU counts
        ("prefix", np.int64),  # the hash of the tokens with KV, or -1: read it through the table
        ("seed", np.uint64),
        ("position", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("context", np.uint32),  # on a GPU, what the row read from its KV
    ],
    align=True,
)

PADDING_ROW = np.zeros((), ROW)
PADDING_ROW["slot"], PADDING_ROW["top_p"] = -1, 1.0

Rows = NDArray[np.void]

EMBEDDING_SIZE = 8  # the synthetic model's embedding is its first logits


class LogitShape(NamedTuple):
    """The synthetic model as its kernels take it."""

    vocab: int
    end_token: int
    end_threshold: int  # the share of rows that the end token dominates, times 2^32


class Batch(Protocol):
    rows: Rows  # the live rows, then any padding
    chunks: Ints  # empty if every row computes one token
    padded: bool  # a decode batch of one of the fixed sizes


class PagedModel(Protocol):
    """A model with its KV in the blocks of one pool."""

    def forward(self, batch: Batch) -> Any:
        """Write every row's KV, then give logits [rows, vocab], on the host or the device."""

    def embedding(self, row: int) -> Floats:
        """The embedding of a row of the last `forward`."""

    def first_wrong(self, slots: list[int], tokens: list[Ints]) -> tuple[int, int] | None:
        """The first (slot, position) whose KV is not that of the slot's tokens."""

    def copy_blocks(self, sources: Ints, targets: Ints, origin: Any) -> None:
        """Copy blocks of `origin`, which is this model or one of its kind in another pool."""

"""A plan as a model sees it, and the part of a model that lives in the blocks of one pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints
from testbed.core.step import BlockTables

Rows = NDArray[np.void]  # of kernels_numba.batch_layout.ROW

EMBEDDING_SIZE = 8  # the synthetic model's embedding is its first logits


class LogitShape(NamedTuple):
    """The synthetic model as its kernels take it."""

    vocab: int
    end_token: int
    end_threshold: int  # the share of rows that the end token dominates, times 2^32


class Batch(Protocol):
    tables: BlockTables
    rows: Rows  # the plan's, then either rows that only read, or padding
    live: int  # how many are the plan's
    columns: int  # how many are not padding
    padded: bool  # a decode batch of one of the fixed sizes
    chunks: Ints  # empty if every row computes one token
    drafts: Ints  # [lines, rows], if a step has several places
    missing_drafts: Ints  # [steps, columns], for a model that looks up n-grams between steps
    places: int
    lines: int
    flags: int
    top_logprobs: int  # the most that a row asks for

    @property
    def stores(self) -> tuple[Any, ...]:
        """The slots' states, then the data and extents of their history and of their lists."""


class PagedModel(Protocol):
    def run(self, batch: Batch) -> tuple[Ints, StepLogprobs | None]:
        """Write KV, and draw [lines, columns] tokens for the rows that the kernel samples.

        It may stop after a step that ends a row.
        """

    def logits(self, batch: Batch, wanted: Sequence[int]) -> Any:
        """After a `run` of one line: [rows, vocab], with at least the wanted rows filled."""

    def embedding(self, batch: Batch, row: int) -> Floats:
        """After `logits`."""

    def check(self, batch: Batch) -> tuple[int, int, int] | None:
        """The first (row, group, position) with wrong KV among the unverified and finished rows."""

    def copy_blocks(self, pairs: Ints) -> None: ...

    def read_blocks(self, blocks: Ints) -> NDArray[np.uint32]:
        """[blocks, words]"""

    def write_blocks(self, blocks: Ints, kv: NDArray[np.uint32]) -> None: ...

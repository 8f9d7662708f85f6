"""What a block pool is: the public protocols, and the extras that the engine's own pools have.

A sequence is a small integer that the caller chooses. `match`, `extend` or `reparent` opens it,
`release` closes it, and the number may then be used again. Batches are contiguous int32 arrays.
Every update is all or nothing: it raises `OutOfBlocks` or `ValueError` before it changes anything.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Protocol

import numpy as np
from numpy.typing import NDArray

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]

PRUNE: Final = -1
"""The parent of a sequence that `reparent` is to release."""

ONE_A_STEP: Final = np.zeros((0, 0), np.int32)
"""In place of how much each row of a span grows."""


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class OutOfBlocks(Exception):
    """The pool refused an update, and changed nothing. It would fit with `short` more blocks."""

    def __init__(self, short: int) -> None:
        self.short = short

    def __str__(self) -> str:
        return f"the pool is {self.short} block{'s' * (self.short != 1)} short"


@dataclass(frozen=True, eq=False)
class PoolSnapshot:
    """A copy of a pool's state. Two snapshots are equal when every field is."""

    refcounts: Int32s
    """For each block, its table references plus its holds."""
    holds: Int32s
    """For each block, the holds from `hold` and `allocate`."""
    keyed: NDArray[np.bool_]
    """For each block, whether the prefix cache has a key for it."""
    free_order: Int32s
    """The blocks that nobody references, the next to be handed out first."""
    tables: dict[int, list[int]]
    """The blocks of each open sequence."""
    lengths: dict[int, int]
    """The token slots of each open sequence."""

    def difference(self, other: PoolSnapshot) -> str | None:
        """The first thing that differs, in words, or None."""
        for name in ("tables", "lengths"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                seq = next(s for s in (*ours, *theirs) if ours.get(s) != theirs.get(s))
                return f"{name} of sequence {seq}: {ours.get(seq)} against {theirs.get(seq)}"
        for name in ("refcounts", "holds", "keyed", "free_order"):
            ours, theirs = np.asarray(getattr(self, name)), np.asarray(getattr(other, name))
            if len(ours) != len(theirs):
                return f"{name}: {len(ours)} blocks against {len(theirs)}"
            if (ours != theirs).any():
                at = int(np.argmax(ours != theirs))
                return f"{name}[{at}]: {ours[at]} against {theirs[at]}"
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolSnapshot) and self.difference(other) is None


class Pool(Protocol):
    """A refcounted pool of KV blocks. A class is built as `Class(num_blocks, block_size)`."""

    num_blocks: int
    block_size: int

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        """Open `seq` on the cached blocks that begin `tokens`; return how many tokens they hold.

        Refused unless all of `tokens` would fit. Only the hits are taken: `extend` adds the rest.
        """

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        """Give `seqs[i]` room for `counts[i]` more tokens, in row order."""

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        """Name the next `counts[i]` tokens of `seqs[i]`; each block that this fills gets its key.

        `tokens` holds the rows one after another. A sequence's next token is the first that
        neither `match` nor `insert` has covered, and `extend` must have made room for it.
        """

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        """Make each `seqs[i]` what `parents[i]` was, all at once: a fork, a move or a `PRUNE`.

        Sequences that are not listed stay as they are. A partial last block is never shared: it
        stays with the parent if that lives on, else goes to its first child, and every other child
        gets a new block. Returns the (source, target) pairs, shape [copies, 2], whose KV the caller
        must copy before anything else is written. No target is also a source.
        """

    def release(self, seqs: Int32s) -> None:
        """Close the sequences, one after another, walking each table from its tail."""

    def hold(self, blocks: Int32s) -> None:
        """Add a reference to each block, which is in use or cached. Repeats count."""

    def release_blocks(self, blocks: Int32s) -> None:
        """Drop a hold on each block, walking the list from its tail. Repeats count."""

    def table(self, seq: int) -> Int32s:
        """A copy of the blocks of an open sequence."""

    def snapshot(self) -> PoolSnapshot:
        """A copy of the whole state."""


class TruncatingPool(Protocol):
    """What speculative decoding needs of a `Pool` besides."""

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        """Shorten each sequence, and release the blocks past its new end, the last first.

        It cannot lose tokens that `match` or `insert` has named, or end in a partial block that
        is null, has a key or is in another table.
        """


class WindowPool(Protocol):
    """What KV groups need of a `Pool` besides, with `lookup`.

    A query at position p reads positions `p - window + 1` to `p`. Blocks before those are null,
    which a table shows as -1. Sequences with a window hit only on each other's blocks.
    """

    def lookup_window(self, tokens: Int32s, salt: str | None, window: int) -> int:
        """How many tokens `match_window` would find. Changes nothing."""

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        """Open `seq` on the longest prefix that has its next token's window cached.

        It takes only the blocks of that window, and is never refused. Returns the prefix's length.
        """

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        """Release what lies before the window of each sequence's query at `positions[i]`."""


class SpanPool(Pool, TruncatingPool, WindowPool, Protocol):
    """What the engine and the models use. `testbed.pool.create_pool` makes one from any `Pool`.

    Token `position` of `seq` lies in block `tables[starts[seq] + position // block_size]`.
    An update may replace either array and move any table: read the attributes again after it.
    """

    @property
    def tables(self) -> Int32s: ...

    @property
    def starts(self) -> Int64s: ...

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        """`match`, then `extend` and `insert` up to `budget` more tokens; return the tokens hit.

        Refused unless all of `tokens` and `spare` more blocks would fit.
        """

    def extend_span(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        """`extend`, then add a token to every row in each further step; return the steps done.

        It does at least one of `steps`, or is refused because the first does not fit. Row s of
        `usage`, shape [at least steps, 3], gets `usage()` as it was after step s. With drafts,
        `grown[s, i]` says how many tokens row i has gained by step s, after the first.
        """

    def reserve(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        """Like `extend_span`, but the blocks are only written past the ends of the tables.

        They stay free and keep their keys. The next update must be an `extend_span` of the same
        rows for as many steps as ran, which takes the very same blocks.
        """

    def insert_tokens(
        self,
        seqs: Int32s,
        tokens: Int32s,
        starts: Int64s,
        steps: int,
        limits: Int64s,
        grown: Int32s = ONE_A_STEP,
    ) -> None:
        """Key every block that the last `steps` steps filled, in the order that they filled.

        A sequence's tokens begin at `tokens[starts[seq]]`, and `limits[seq]` of them are known.
        """

    def slide_span(self, seqs: Int32s, positions: Int32s, steps: int, usage: Int64s) -> None:
        """`slide` before each step of a span but the first, up to `positions` before the last.

        The span has been extended and keyed, and `usage` is corrected for what each step frees.
        """

    def steps_while_shared(self, seqs: Int32s, positions: Int32s, steps: int) -> int:
        """How many of `steps` from `positions` on keep every shared block in their windows."""

    def hits_in_use(self, tokens: Int32s, salt: str | None, window: int) -> int:
        """How many of the blocks that a match would take have references already."""

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        """How many tokens `match` would find. Changes nothing."""

    def usage(self) -> tuple[int, int, int]:
        """The blocks that are (used, cached and unreferenced, free), which add up to the pool."""

    def shared_blocks(self) -> int:
        """How many blocks have more than one reference. `extend` never changes it."""


class EvictionPolicy(Protocol):
    """Chooses which cached block loses its key when no free block is left. Built as `Class()`."""

    def add(self, block: int, hits: int, depth: int) -> None:
        """Nobody references this cached block any more, so it may be evicted.

        It has been matched `hits` times since it got its key, and `depth` blocks come before it
        in its prefix. Calls come in the order of release, deepest block first.
        """

    def remove(self, block: int) -> None:
        """An added block is referenced again, and may not be evicted."""

    def evict(self) -> int:
        """Name one added block, and forget it."""

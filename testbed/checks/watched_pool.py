"""A pool behind a proxy that checks every update against snapshots and a ledger of its own."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.checks.journal import Journal
from testbed.core.errors import InvariantError
from testbed.core.pool import PRUNE, Int32s, Int64s, OutOfBlocks, PoolSnapshot, SpanPool
from testbed.pool import audit


class WatchedPool:
    def __init__(self, pool: SpanPool, replica: int, journal: Journal) -> None:
        self._pool, self._replica, self._journal = pool, replica, journal
        self._size = pool.block_size
        self.seen: PoolSnapshot = pool.snapshot()  # after the last update
        self.held: Counter[int] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        most = self._blocks(len(tokens)) + spare  # hits that are in use make it fewer
        return self._open("admit", most, seq, tokens, salt, budget, spare)

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        return self._open("match", self._blocks(len(tokens)), seq, tokens, salt)

    def _open(self, action: str, most: int, seq: int, tokens: Int32s, *others: Any) -> int:
        self._journal.owners.pop((self._replica, seq), None)  # the scheduler names the new one
        hit = self._update(action, [seq], lambda: most, seq, tokens, *others)
        if hit % self._size or not 0 <= hit < len(tokens):
            detail = f"{action} found {hit} of {len(tokens)} tokens, in blocks of {self._size}"
            raise InvariantError("hits_are_whole_blocks", detail)
        return int(hit)

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        self._extend("extend", seqs, counts)

    def extend_span(self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s) -> int:
        if steps == 1 and not counts.any():  # it only fills in `usage`
            return self._pool.extend_span(seqs, counts, steps, usage)
        return int(self._extend("extend_span", seqs, counts, steps, usage))

    def _extend(self, action: str, seqs: Int32s, counts: Int32s, *others: Any) -> Any:
        old, slots = self.seen, seqs.tolist()

        def need() -> int:
            grown = zip((old.lengths[slot] for slot in slots), counts.tolist(), strict=True)
            return sum(self._blocks(had + more) - self._blocks(had) for had, more in grown)

        return self._update(action, slots, need, seqs, counts, *others)

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        self._update("insert", [], None, seqs, counts, tokens)

    def insert_span(self, seqs: Int32s, tokens: Int32s, steps: int = 1) -> None:
        self._update("insert_span", [], None, seqs, tokens, steps)

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        old, parent_of = self.seen, dict(zip(seqs.tolist(), parents.tolist(), strict=True))

        def need() -> int:
            """The blocks that the result takes, less those in use now."""
            origins = [seq for seq in old.tables if seq not in parent_of]
            origins += [parent for parent in parent_of.values() if parent != PRUNE]
            kept = {block for seq in origins for block in old.tables[seq]} | {*+self.held}
            partial = [seq for seq in origins if old.lengths[seq] % self._size]
            copies = len(partial) - len(set(partial))
            return len(kept) + copies - int(np.count_nonzero(old.refcounts))

        copies: Int32s = self._update("reparent", list(parent_of), need, seqs, parents)
        for seq, parent in parent_of.items():
            length = old.lengths.get(parent)
            full = (length or 0) // self._size
            wanted, table = old.tables.get(parent, [])[:full], self.seen.tables.get(seq, [])
            if self.seen.lengths.get(seq) != length or table[:full] != wanted:
                was = "pruned" if parent == PRUNE else f"made a copy of {old.tables[parent]}"
                detail = f"slot {seq} was {was}, and its table is {table}"
                raise self._broken("reparent_follows_parents", detail, seq)
        return copies

    def release(self, seqs: Int32s) -> None:
        self._update("release", seqs.tolist(), None, seqs)
        for seq in seqs.tolist():
            if table := self.seen.tables.get(seq):
                raise self._broken("release_closes", f"a released table is still {table}", seq)

    def hold(self, blocks: Int32s) -> None:
        self.held.update(blocks.tolist())
        self._journal.note(f"a transfer took a hold on {blocks.tolist()}", (), blocks.tolist())
        self._update("hold", [], None, blocks)

    def release_blocks(self, blocks: Int32s) -> None:
        self.held.subtract(blocks.tolist())
        self._journal.note(f"a transfer dropped its hold on {blocks.tolist()}", (), blocks.tolist())
        self._update("release_blocks", [], None, blocks)

    def _update(
        self, action: str, slots: list[int], need: Callable[[], int] | None, *arguments: Any
    ) -> Any:
        """Carry out an update of `slots`, which must succeed if `need()` blocks are free."""
        old, first = self.seen, slots[0] if slots else -1
        try:
            result = getattr(self._pool, action)(*arguments)
        except OutOfBlocks as refusal:
            self._look(f"a refused {action}")
            if difference := old.difference(self.seen):
                detail = f"{action} was refused, and changed the {difference}"
                raise self._broken("refusal_changes_nothing", detail, first) from None
            if need is None or need() <= len(old.free_order):
                detail = f"{action} fits in {len(old.free_order)} free blocks, but {refusal}"
                raise self._broken("fitting_update_succeeds", detail, first) from None
            raise
        except ValueError as misuse:
            name = "release_only_held" if action.startswith("release") else "pool_accepts_update"
            raise self._broken(name, f"{action} raised: {misuse}", first) from None
        self._look(action)
        self._check(action, slots, old, self.seen)
        return result

    def _look(self, action: str) -> None:
        old, self.seen = self.seen, self._pool.snapshot()
        self._journal.note_tables(self._replica, action, old, self.seen)

    def _check(self, action: str, slots: list[int], old: PoolSnapshot, new: PoolSnapshot) -> None:
        audit(new, self._size)
        self.held = Counter({block: count for block, count in self.held.items() if count})
        for block in {*self.held, *np.flatnonzero(new.holds).tolist()}:
            if new.holds[block] != self.held[block]:
                detail = (
                    f"it is held {self.held[block]} times, and the pool counts {new.holds[block]}"
                )
                raise InvariantError("holds_count_in_full", detail, block=block)
        for seq in (old.tables.keys() | new.tables.keys()).difference(slots):
            if old.tables.get(seq) != new.tables.get(seq):
                detail = f"{action} of slots {slots} changed the table of slot {seq}"
                raise self._broken("updates_touch_only_their_own", detail, seq)

    def _broken(self, invariant: str, detail: str, slot: int) -> InvariantError:
        job = self._journal.owners.get((self._replica, slot))
        return InvariantError(invariant, detail, job.id if job else None)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._size)

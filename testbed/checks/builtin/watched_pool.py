"""A pool behind a proxy that checks every update against snapshots and a ledger of its own."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from testbed.checks.builtin.cache import CacheChecks
from testbed.checks.journal import Journal, Note, listed
from testbed.core.errors import InvariantError
from testbed.core.pool import (
    ONE_A_STEP,
    PRUNE,
    Int32s,
    Int64s,
    OutOfBlocks,
    PoolSnapshot,
    SpanPool,
    blocks_for,
)
from testbed.pool import audit

# An engine rarely asks for too much. So once this few blocks are to spare, an update is first
# tried with just enough added that it must be refused.
_NEARLY_FULL = 8


class WatchedPool:
    def __init__(self, pool: SpanPool, cache: CacheChecks, replica: int, journal: Journal) -> None:
        self._pool, self._cache, self._replica, self._journal = pool, cache, replica, journal
        self._size = pool.block_size
        self.seen: PoolSnapshot = pool.snapshot()  # after the last update
        self.held: Counter[int] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def snapshot(self) -> PoolSnapshot:
        return self.seen

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        hit = self._open("admit", spare, seq, tokens, salt, budget, spare)
        self._follow("admit", [seq], (seq, tokens, salt, budget), hit)
        self._cache.named(seq, tokens[: hit + budget].tolist(), self.seen)
        return hit

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        hit = self._open("match", 0, seq, tokens, salt)
        self._follow("match", [seq], (seq, tokens, salt), hit)
        return hit

    def _open(
        self, action: str, spare: int, seq: int, tokens: Int32s, salt: str | None, *others: Any
    ) -> int:
        old, blocks = self.seen, blocks_for(len(tokens), self._size)
        # Hits that are in use make it need fewer.
        hit = int(self._update(action, [seq], blocks + spare, seq, tokens, salt, *others))
        if hit % self._size or not 0 <= hit < len(tokens):
            detail = f"{action} found {hit} of {len(tokens)} tokens, in blocks of {self._size}"
            raise InvariantError("hits_are_whole_blocks", detail)
        hits = list(self.seen.tables.get(seq, [])[: hit // self._size])
        if blocks - sum(old.refcounts[block] > 0 for block in hits) > len(old.free_order):
            detail = f"{action} let in {len(tokens)} tokens with {len(old.free_order)} blocks free"
            raise InvariantError("oversized_update_is_refused", detail)
        self._cache.opened(seq, salt, hits, tokens[:hit].tolist())
        return hit

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        slots, lengths = seqs.tolist(), self.seen.lengths
        grown = zip((lengths[slot] for slot in slots), counts.tolist(), strict=True)
        need = sum(
            blocks_for(had + more, self._size) - blocks_for(had, self._size) for had, more in grown
        )
        if need and 0 <= (spare := len(self.seen.free_order) - need) < _NEARLY_FULL:
            more = counts.copy()
            more[-1] += (spare + 1) * self._size
            self._overask("extend", slots, seqs, more)
        self._update("extend", slots, need, seqs, counts)
        self._follow("extend", slots, (seqs, counts))

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        hit = int(self._update("match_window", [seq], None, seq, tokens, salt, window))
        hits = [block for block in self.seen.tables[seq] if block >= 0]
        self._cache.opened(seq, salt, hits, tokens[:hit].tolist())
        self._follow("match_window", [seq], (seq, tokens, salt, window), hit)
        return hit

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        self._update("slide", seqs.tolist(), None, seqs, positions)
        self._follow("slide", seqs.tolist(), (seqs, positions))

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        self._update("truncate", seqs.tolist(), None, seqs, lengths)
        self._follow("truncate", seqs.tolist(), (seqs, lengths))

    def extend_span(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        """Steps come singly here, so this only reports the usage."""
        if counts.any():
            self.extend(seqs, counts)
        self._pool.extend_span(seqs, np.zeros_like(counts), 1, usage)
        free = np.asarray(self.seen.free_order, np.int64)
        cached = int(np.asarray(self.seen.keyed)[free].sum())
        found = [*usage[0].tolist(), self._pool.shared_blocks()]
        shared = int((np.asarray(self.seen.refcounts) > 1).sum())
        if found != (wanted := [self.num_blocks - len(free), cached, len(free) - cached, shared]):
            detail = f"it reports {found} used, cached, free and shared blocks, but has {wanted}"
            raise InvariantError("blocks_add_up", detail)
        return 1

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        self._update("insert", [], None, seqs, counts, tokens)
        self._cache.repeat("insert", (seqs, counts, tokens))
        for seq, more in zip(seqs.tolist(), np.split(tokens, np.cumsum(counts)), strict=False):
            self._cache.named(seq, self._cache.tokens(seq) + more.tolist(), self.seen)

    def insert_tokens(
        self,
        seqs: Int32s,
        tokens: Int32s,
        starts: Int64s,
        steps: int,
        limits: Int64s,
        grown: Int32s = ONE_A_STEP,
    ) -> None:
        self._update("insert_tokens", [], None, seqs, tokens, starts, steps, limits)
        self._cache.repeat("insert_tokens", (seqs, tokens, starts, steps, limits))
        for seq in seqs.tolist():
            known = tokens[starts[seq] :][: min(self.seen.lengths[seq], limits[seq])]
            self._cache.named(seq, known.tolist(), self.seen)

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        old, parent_of = self.seen, dict(zip(seqs.tolist(), parents.tolist(), strict=True))
        origins = [seq for seq in old.tables if seq not in parent_of]
        origins += [parent for parent in parent_of.values() if parent != PRUNE]
        kept = {b for seq in origins for b in old.tables[seq] if b >= 0} | {*+self.held}
        partial = [seq for seq in origins if old.lengths[seq] % self._size]
        need = len(kept) + len(partial) - len(set(partial)) - int(np.count_nonzero(old.refcounts))
        forking = [parent for parent in parent_of.values() if parent in partial]
        if forking and 0 <= (spare := len(old.free_order) - need) < _NEARLY_FULL:
            unused = max([*old.tables, *parent_of]) + 1
            rows = parent_of | dict.fromkeys(range(unused, unused + spare + 1), forking[0])
            self._overask(
                "reparent", [*parent_of], *np.array([[*rows], [*rows.values()]], np.int32)
            )

        copies: Int32s = self._update("reparent", list(parent_of), need, seqs, parents)
        for seq, parent in parent_of.items():
            length = old.lengths.get(parent)
            full = (length or 0) // self._size
            wanted, table = old.tables.get(parent, [])[:full], self.seen.tables.get(seq, [])
            if self.seen.lengths.get(seq) != length or table[:full] != wanted:
                was = "pruned" if parent == PRUNE else f"made a copy of {old.tables[parent]}"
                detail = f"slot {seq} was {was}, and its table is {table}"
                raise self._broken("reparent_follows_parents", detail, seq)
        self._cache.forked(parent_of, old, self.seen)
        self._follow("reparent", list(parent_of), (seqs, parents))
        return copies

    def release(self, seqs: Int32s) -> None:
        self._update("release", seqs.tolist(), None, seqs)
        for seq in seqs.tolist():
            if table := self.seen.tables.get(seq):
                raise self._broken("release_closes", f"a released table is still {table}", seq)
        self._cache.repeat("release", (seqs,))

    def hold(self, blocks: Int32s) -> None:
        self.held.update(blocks.tolist())
        self._note(f"a transfer took a hold on {listed(blocks.tolist())}", blocks.tolist())
        self._update("hold", [], None, blocks)
        self._cache.repeat("hold", (blocks,))

    def release_blocks(self, blocks: Int32s) -> None:
        self._note(f"a transfer dropped its hold on {listed(blocks.tolist())}", blocks.tolist())
        for block in Counter(blocks.tolist()) - self.held:
            raise InvariantError("release_only_held", "nobody holds it any more", block=block)
        self.held.subtract(blocks.tolist())
        self._update("release_blocks", [], None, blocks)
        self._cache.repeat("release_blocks", (blocks,))

    def _follow(
        self, action: str, slots: list[int], arguments: tuple[Any, ...], hit: int | None = None
    ) -> None:
        self._cache.repeat(action, arguments, hit)
        self._cache.compare(slots, self.seen)

    def _overask(self, action: str, slots: list[int], *arguments: Int32s) -> None:
        call = f"{action}({', '.join(str(each.tolist()) for each in arguments)})"
        try:
            self._try(action, slots, *arguments)
        except OutOfBlocks:
            return
        except InvariantError as error:
            error.detail += f" (the checker tried {call}, which is one block too much)"
            raise
        raise self._broken("oversized_update_is_refused", f"{call} is a block short", slots[0])

    def _update(self, action: str, slots: list[int], need: int | None, *arguments: Any) -> Any:
        """Carry out an update of `slots`, which must succeed if `need` blocks are free."""
        old, free = self.seen, len(self.seen.free_order)
        try:
            result = self._try(action, slots, *arguments)
        except OutOfBlocks as refusal:
            if need is None or need <= free:
                detail = f"{action} fits, with {free} blocks free, but {refusal}"
                raise self._broken("fitting_update_succeeds", detail, *slots) from None
            if action in ("extend", "reparent") and refusal.short != need - free:
                detail = f"{action} needs {need} blocks and {free} are free, but {refusal}"
                raise self._broken("refusal_counts_blocks", detail, *slots) from None
            raise
        self._look(action)
        self._check(action, slots, old, self.seen)
        return result

    def _try(self, action: str, slots: list[int], *arguments: Any) -> Any:
        old = self.seen
        try:
            return getattr(self._pool, action)(*arguments)
        except OutOfBlocks:
            self._look(f"a refused {action}")
            if difference := old.difference(self.seen):
                detail = f"{action} was refused, and changed the {difference}"
                raise self._broken("refusal_changes_nothing", detail, *slots) from None
            raise
        except ValueError as misuse:
            name = "release_only_held" if action.startswith("release") else "pool_accepts_update"
            raise self._broken(name, f"{action} raised: {misuse}", *slots) from None
        except Exception:
            self._note(f"the pool was asked to {action}, and raised")
            raise

    def _look(self, action: str) -> None:
        old, self.seen = self.seen, self._pool.snapshot()
        if action not in ("admit", "match", "extend"):  # the steps tell of those
            for seq, before in old.tables.items():
                if before != (after := self.seen.tables.get(seq, [])):
                    change = f"the table of slot {seq} went {listed(before)} -> {listed(after)}"
                    self._note(f"{action}: {change}", {*before} ^ {*after}, self._owner(seq))

    def _note(self, text: str, blocks: Collection[int] = (), request: str | None = None) -> None:
        self._journal.add(Note(text, [request] if request else [], blocks))

    def _owner(self, seq: int) -> str | None:
        life = self._journal.ledger.owner(self._replica, seq)
        return life.request.source.id if life else None

    def _check(self, action: str, slots: list[int], old: PoolSnapshot, new: PoolSnapshot) -> None:
        audit(new, self._size)
        self.held = +self.held
        for block in {*self.held, *np.flatnonzero(new.holds).tolist()}:
            if (counted := new.holds[block]) != self.held[block]:
                detail = f"it is held {self.held[block]} times, and the pool counts {counted}"
                raise InvariantError("holds_count_in_full", detail, block=block)
        for seq in (old.tables.keys() | new.tables.keys()).difference(slots):
            if old.tables.get(seq) != new.tables.get(seq):
                detail = f"{action} of slots {slots} changed the table of slot {seq}"
                raise self._broken("updates_touch_only_their_own", detail, seq)

    def _broken(self, invariant: str, detail: str, *slots: int) -> InvariantError:
        return InvariantError(invariant, detail, self._owner(slots[0]) if slots else None)

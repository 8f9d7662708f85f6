"""Runs operations on any `Pool`, and judges each by rules that hold under every policy.

The referee plays the model too: each slot of its KV names the prefix that was written there.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.pool import PRUNE, OutOfBlocks, Pool, PoolSnapshot, blocks_for
from testbed.pool.audit import audit
from testbed.pool.plain import PlainPool

Prefix = tuple[Any, ...]  # the salt, then tokens
_REFUSED = object()


@dataclass(frozen=True)
class _Sequence:
    written: Prefix = (None,)
    length: int = 0

    @property
    def unwritten(self) -> int:
        return self.length - len(self.written) + 1


class Referee:
    def __init__(self, pool: Pool, num_blocks: int, block_size: int) -> None:
        self.pool, self.num_blocks, self.block_size = pool, num_blocks, block_size
        self.log: list[str] = []
        self.seqs: dict[int, _Sequence] = {}
        self.holds: Counter[int] = Counter()
        self.refusals = 0
        self.departure: str | None = None  # the first from the default policy
        self._default = PlainPool(num_blocks, block_size)
        self._kv: dict[int, dict[int, Prefix]] = {}
        self._held_kv: dict[int, dict[int, Prefix]] = {}
        self.state = pool.snapshot()

    def match(self, seq: int, tokens: list[int], salt: str | None) -> int | None:
        """The tokens hit, or None after a refusal."""
        blocks = blocks_for(len(tokens), self.block_size)
        worst = blocks - len(self.state.free_order)  # hits on blocks in use need less
        hit = self._update("match", (seq, tokens, salt), range(worst - blocks, worst + 1))
        if hit is _REFUSED:
            return None
        if hit % self.block_size or not 0 <= hit <= max(len(tokens) - 1, 0):
            detail = (
                f"{hit} of {len(tokens)} tokens hit; whole blocks can, but never the last token"
            )
            raise InvariantError("match_covers_full_blocks", detail)
        self.seqs[seq] = _Sequence((salt, *tokens[:hit]), int(hit))
        self._judge()
        if blocks - hit // self.block_size > len(self.state.free_order):
            raise InvariantError(
                "admission_fits", "the match was accepted, but the rest cannot fit"
            )
        return int(hit)

    def extend(self, counts: dict[int, int]) -> bool:
        old = {seq: self.seqs.get(seq, _Sequence()) for seq in counts}
        new = {seq: replace(old[seq], length=old[seq].length + counts[seq]) for seq in counts}
        short = self._blocks_of(new) - self._blocks_of(old) - len(self.state.free_order)
        if self._update("extend", (list(counts), list(counts.values())), [short]) is _REFUSED:
            return False
        self.seqs |= new
        self._judge()
        for seq in counts:  # what a new block held for its last owner is nobody's now
            for block in self.state.tables[seq][blocks_for(old[seq].length, self.block_size) :]:
                self._kv.pop(block, None)
        return True

    def insert(self, tokens: dict[int, list[int]]) -> None:
        flat = [token for row in tokens.values() for token in row]
        self._update("insert", (list(tokens), [len(row) for row in tokens.values()], flat), [0])
        for seq, row in tokens.items():
            written = self.seqs[seq].written
            for token in row:
                depth, slot = divmod(len(written) - 1, self.block_size)
                written = (*written, token)
                self._kv.setdefault(self.state.tables[seq][depth], {})[slot] = written
            self.seqs[seq] = replace(self.seqs[seq], written=written)
        self._judge()

    def reparent(self, parents: dict[int, int]) -> None:
        origins = {seq: seq for seq in self.seqs} | parents
        origins = {seq: parent for seq, parent in origins.items() if parent != PRUNE}
        kept = {block for parent in origins.values() for block in self.state.tables[parent]}
        tails = [
            parent for parent in origins.values() if self.seqs[parent].length % self.block_size
        ]
        short = len(kept | set(+self.holds)) + len(tails) - len(set(tails)) - self.num_blocks
        keyed = [block for block in kept if self.state.keyed[block]]
        copies = self._update("reparent", (list(parents), list(parents.values())), [short])
        if copies is _REFUSED:
            return
        for source, target in np.reshape(copies, (-1, 2)).tolist():
            self._kv[target] = dict(self._kv.get(source, {}))
        self.seqs = {seq: self.seqs[parent] for seq, parent in origins.items()}
        self._judge()
        for block in keyed:
            if not self.state.keyed[block]:
                raise InvariantError("keys_survive", "it lost its key in an update", block=block)

    def release(self, seqs: list[int]) -> None:
        self._update("release", (seqs,), [0])
        self.seqs = {seq: state for seq, state in self.seqs.items() if seq not in seqs}
        self._judge()

    def hold(self, blocks: list[int]) -> None:
        self._update("hold", (blocks,), [0])
        self.holds.update(blocks)
        self._held_kv |= {block: dict(self._kv.get(block, {})) for block in blocks}
        self._judge()

    def release_blocks(self, blocks: list[int]) -> None:
        self._update("release_blocks", (blocks,), [0])
        self.holds.subtract(blocks)
        self._held_kv = {block: kv for block, kv in self._held_kv.items() if self.holds[block]}
        self._judge()

    def misuse(self, name: str, *arguments: Any) -> None:
        """An operation that must raise, whatever the exception, and change nothing."""
        self.log.append(_call_text(name, arguments))
        try:
            _call(self.pool, name, arguments)
        except Exception:
            self._require_unchanged("misuse_changes_nothing", "it raised an error")
        else:
            change = self.state.difference(self.pool.snapshot())
            detail = f"before and after, {change}" if change else "nothing changed"
            raise InvariantError("misuse_is_an_error", f"the call was accepted; {detail}")

    def _update(self, name: str, arguments: tuple[Any, ...], shorts: Any) -> Any:
        """Make a call. `shorts` has the right counts of missing blocks; up to 0 means it fits."""
        self.log.append(_call_text(name, arguments))
        try:
            result = _call(self.pool, name, arguments)
        except OutOfBlocks as refusal:
            self.log[-1] += f"  # refused, {refusal.short} short"
            self.refusals += 1
            self._require_unchanged("refusal_changes_nothing", "it was refused")
            if max(shorts) <= 0:
                raise InvariantError(
                    "fitting_update_succeeds", "it fits, but was refused"
                ) from None
            if refusal.short <= 0 or refusal.short not in shorts:
                detail = f"it is {max(shorts)} blocks short, not {refusal.short}"
                raise InvariantError("refusal_counts_blocks", detail) from None
            result = _REFUSED
        else:
            if min(shorts) > 0:
                detail = f"it is {min(shorts)} blocks short, but was accepted"
                raise InvariantError("oversized_update_is_refused", detail)
            if result is not None and np.size(result):
                self.log[-1] += f"  # {np.asarray(result).tolist()}"
        self._follow_default(name, arguments)
        return result

    def _follow_default(self, name: str, arguments: tuple[Any, ...]) -> None:
        if self.departure is None:
            try:
                _call(self._default, name, arguments)
            except OutOfBlocks:
                return

    def _require_unchanged(self, invariant: str, what: str) -> None:
        if change := self.state.difference(self.pool.snapshot()):
            raise InvariantError(invariant, f"{what}, but the pool changed: {change}")

    def _judge(self) -> None:
        self.state = state = self.pool.snapshot()
        lengths = {seq: sequence.length for seq, sequence in self.seqs.items()}
        if state.lengths != lengths:
            raise InvariantError("lengths", f"they are {state.lengths}, and should be {lengths}")
        for block in range(self.num_blocks):
            if state.holds[block] != self.holds[block]:
                detail = (
                    f"it has {self.holds[block]} holds, and the pool counts {state.holds[block]}"
                )
                raise InvariantError("holds_count_in_full", detail, block=block)
        audit(state, self.block_size)
        self._read_kv(state)
        if self.departure is None and (change := state.difference(self._default.snapshot())):
            self.departure = f"{change} under the default policy"

    def _read_kv(self, state: PoolSnapshot) -> None:
        for seq, sequence in self.seqs.items():
            if (table := list(self.pool.table(seq))) != list(state.tables[seq]):
                raise InvariantError("table_equals_snapshot", f"table({seq}) differs from it")
            for position in range(len(sequence.written) - 1):
                depth, slot = divmod(position, self.block_size)
                found = self._kv.get(table[depth], {}).get(slot)
                if found != (wanted := sequence.written[: position + 2]):
                    detail = f"sequence {seq} needs {_kv_text(wanted)}, and reads {_kv_text(found)}"
                    raise InvariantError("right_kv", detail, block=int(table[depth]))
        for block, slots in self._held_kv.items():
            if not slots.items() <= self._kv.get(block, {}).items():
                raise InvariantError("held_kv_stays", "it was written while held", block=block)

    def _blocks_of(self, seqs: dict[int, _Sequence]) -> int:
        return sum(blocks_for(sequence.length, self.block_size) for sequence in seqs.values())


def _call(pool: Pool, name: str, arguments: tuple[Any, ...]) -> Any:
    values = (np.array(v, np.int32) if isinstance(v, list) else v for v in arguments)
    return getattr(pool, name)(*values)


def _call_text(name: str, arguments: tuple[Any, ...]) -> str:
    return f"pool.{name}({', '.join(map(repr, arguments))})"


def _kv_text(prefix: Prefix | None) -> str:
    if prefix is None:
        return "an unwritten slot"
    salt, *tokens = prefix
    return f"the KV of {tokens}" + ("" if salt is None else f" under salt {salt!r}")

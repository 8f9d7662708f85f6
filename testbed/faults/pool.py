"""Wrong pools. Each is the plain Python one with one mistake."""

from dataclasses import replace

import numpy as np

from testbed.core.pool import PRUNE, Int32s
from testbed.pool.plain import PlainPool


def _pruned(pool: PlainPool, seqs: Int32s, parents: Int32s) -> list[int]:
    """The beams that have no child in an update. A mere release has none."""
    if (parents == PRUNE).all():
        return []
    return [seq for seq in seqs.tolist() if seq in pool.seqs and seq not in parents]


class ReleasesOnlyLastBlock(PlainPool):
    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        pruned = [self.seqs[seq].table for seq in _pruned(self, seqs, parents)]
        copies = super().reparent(seqs, parents)
        for table in pruned:  # all but the last keep the beam's reference
            self.blocks.reference(table[:-1])
        return copies


class ReleasesBeforeChecking(PlainPool):
    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        for seq in _pruned(self, seqs, parents):
            self.blocks.drop(self.seqs[seq].table)
            self.seqs[seq] = replace(self.seqs[seq], table=(), length=0)
        return super().reparent(seqs, parents)


class IgnoresDyingBlocks(PlainPool):
    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        partial = [
            parent
            for parent in parents.tolist()
            if parent != PRUNE and self.seqs[parent].length % self.block_size
        ]
        heirs = set(partial).intersection(seqs.tolist())
        self._require(len(partial) - len(heirs))
        return super().reparent(seqs, parents)


class HoldsAreFlags(PlainPool):
    def hold(self, blocks: Int32s) -> None:
        super().hold(np.array([b for b in blocks.tolist() if not self.holds[b]], np.int32))


class SharesPartialTails(PlainPool):
    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        rows = list(zip(seqs.tolist(), parents.tolist(), strict=True))
        children = {seq: self.seqs[parent] for seq, parent in rows if parent != PRUNE}
        for child in children.values():
            self.blocks.reference(child.table)
        for seq, _ in rows:
            if seq in self.seqs:
                self.blocks.drop(self.seqs.pop(seq).table)
        self.seqs.update(children)
        return np.empty((0, 2), np.int32)


class WindowOneShort(PlainPool):
    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        return super().match_window(seq, tokens, salt, max(window - 1, 1))

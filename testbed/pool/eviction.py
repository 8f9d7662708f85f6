"""Eviction policies. Least recently used needs none: it is the pool's own free order."""

from collections import OrderedDict, defaultdict


class LeastFrequentlyUsed:
    """Evicts the block with the fewest hits, and of those the one that was released first."""

    def __init__(self) -> None:
        self._by_hits: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._hits: dict[int, int] = {}

    def add(self, block: int, hits: int, depth: int) -> None:
        self._by_hits[hits][block] = None
        self._hits[block] = hits

    def remove(self, block: int) -> None:
        hits = self._hits.pop(block)
        del self._by_hits[hits][block]
        if not self._by_hits[hits]:
            del self._by_hits[hits]

    def evict(self) -> int:
        block = next(iter(self._by_hits[min(self._by_hits)]))
        self.remove(block)
        return block

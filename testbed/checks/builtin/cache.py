"""The prefix cache's rules: whose blocks may be hit, and what the default policy hands out."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.pool import PRUNE, PoolSnapshot
from testbed.core.scheduler import CachedBlock
from testbed.kv.groups import group_and_salt
from testbed.pool.plain import PlainBlocks, PlainPool
from testbed.pool.plugin import PluginPool
from testbed.scenario.schema import PoolSection


class _ChainedBlocks(PlainBlocks):
    """Keys that cost no more than their tokens, since a checked run may have long prompts."""

    def keys(self, tokens: Sequence[int], salt: str | None) -> Iterator[Any]:
        key = hash((salt,))
        for start in range(0, len(tokens) - self.block_size + 1, self.block_size):
            key = hash((key, *tokens[start : start + self.block_size]))
            yield key


class _DefaultPool(PlainPool):
    allocator = _ChainedBlocks


class CacheChecks:
    """Follows the updates that a pool accepted.

    Under the default policy a plain pool repeats them, and must come to the same hits and tables.
    """

    def __init__(self, given: PoolSection, has_groups: bool) -> None:
        self._size, self._has_groups, self._twin = given.block_size, has_groups, None
        if given.eviction == "lru" and not given.plugin:
            self._twin = PluginPool(_DefaultPool, given.num_blocks, self._size, given.prefix_cache)
        self._salt_of_seq: dict[int, str | None] = {}
        self._salt_of_block: dict[int, str | None] = {}
        self._tokens: dict[int, list[int]] = {}  # that the pool has been told, by sequence
        self._keys: dict[int, CachedBlock] = {}

    def tokens(self, seq: int) -> list[int]:
        return self._tokens.get(seq, [])

    def named(self, seq: int, tokens: list[int], pool: PoolSnapshot) -> None:
        """The pool knows these tokens of a sequence, and may have keyed their blocks."""
        size, old = self._size, len(self.tokens(seq))
        for place in range(old // size, len(tokens) // size):
            salt = self._salt_of_seq[seq]
            owner = group_and_salt(salt) if salt and self._has_groups else (0, salt)
            prefix = tuple(tokens[: (place + 1) * size])
            self._keys[pool.tables[seq][place]] = CachedBlock(*owner, prefix)
        if len(tokens) > old:
            self._tokens[seq] = tokens

    def keys(self, pool: PoolSnapshot) -> dict[int, CachedBlock]:
        """What the pool was told of each block that has a key."""
        self._keys = {
            block: key for block, key in self._keys.items() if block >= 0 and pool.keyed[block]
        }
        return self._keys.copy()

    def opened(self, seq: int, salt: str | None, hits: list[int], tokens: list[int]) -> None:
        self._salt_of_seq[seq], self._tokens[seq] = salt, tokens
        for block in hits:
            if (owner := self._salt_of_block.get(block, salt)) != salt:
                detail = f"it was written under the salt {owner!r}, and hit under {salt!r}"
                raise InvariantError("salts_never_share", detail, block=block)

    def forked(self, parent_of: dict[int, int], old: PoolSnapshot, new: PoolSnapshot) -> None:
        salts = self._salt_of_seq
        salts |= {seq: salts[parent] for seq, parent in parent_of.items() if parent != PRUNE}
        self._tokens |= {seq: self.tokens(parent) for seq, parent in parent_of.items()}
        lost = np.flatnonzero(np.asarray(old.keyed) & ~np.asarray(new.keyed)).tolist()
        for seq, table in new.tables.items() if lost else ():
            for block in set(lost).intersection(table[: new.lengths[seq] // self._size]):
                raise InvariantError("keys_survive", "it lost its key in a fork", block=block)

    def repeat(self, action: str, arguments: tuple[Any, ...], result: Any = None) -> None:
        if self._twin:
            wanted = getattr(self._twin, action)(*arguments)
            if action in ("admit", "match", "match_window") and wanted != result:
                detail = f"{action} found {result} tokens, where the cache holds {wanted}"
                raise InvariantError("default_policy", detail)

    def compare(self, slots: list[int], new: PoolSnapshot) -> None:
        """Look at the tables that an update has changed."""
        for seq in filter(new.tables.__contains__, slots):
            table = new.tables[seq]
            self._salt_of_block |= dict.fromkeys(table, self._salt_of_seq[seq])
            if self._twin and table != (wanted := self._twin.table(seq).tolist()):
                block = next(a for a, b in zip(table, wanted, strict=True) if a != b)
                detail = f"the table of slot {seq} is {table}, and by default {wanted}"
                raise InvariantError("default_policy", detail, block=block)

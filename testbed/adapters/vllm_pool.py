"""vLLM's `BlockPool` as a `Pool`. Written against vLLM 0.35.

vLLM keeps the refcounts, the free queue, the hashes and the cache. Its `BlockPool` has no tables,
forks or holds, so those are `PlainPool`'s, carried out through vLLM's own calls.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from testbed.core.errors import InputError
from testbed.core.pool import Int32s
from testbed.pool.plain import PlainPool

_GROUP = 0  # the only KV cache group


class VllmBlocks:
    """vLLM keeps its block 0 as a placeholder, so our block b is its block b + 1."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        try:
            module = importlib.import_module("vllm.v1.core.block_pool")
        except ImportError as error:
            raise InputError(f"this adapter needs vLLM: pip install vllm ({error})") from error
        utilities = importlib.import_module("vllm.v1.core.kv_cache_utils")
        sha256 = importlib.import_module("vllm.utils.hashing").sha256
        utilities.init_none_hash(sha256)
        self.block_size = block_size
        self.pool = module.BlockPool(
            num_blocks + 1, enable_caching=True, hash_block_size=block_size
        )
        self.hasher = utilities.get_request_block_hasher(block_size, sha256)
        self._blocks = self.pool.blocks[1:]

    def refcount(self, block: int) -> int:
        return self._blocks[block].ref_cnt

    def has_key(self, block: int) -> bool:
        return self._blocks[block].block_hash is not None

    def free_count(self) -> int:
        return self.pool.get_num_free_blocks()

    def free_order(self) -> list[int]:
        return [block.block_id - 1 for block in self.pool.free_block_queue.get_all_free_blocks()]

    def keys(self, tokens: Sequence[int], salt: str | None) -> Iterator[bytes]:
        return iter(self.hasher(request_of(list(tokens), salt)))

    def find(self, key: bytes) -> int | None:
        found = self.pool.get_cached_block(key, [_GROUP])
        return found[0].block_id - 1 if found else None

    def set_key(self, block: int, key: bytes) -> None:
        request = SimpleNamespace(block_hashes=[key])
        self.pool.cache_full_blocks(request, [self._blocks[block]], 0, 1, self.block_size, _GROUP)

    def take(self, count: int) -> list[int]:
        return [block.block_id - 1 for block in self.pool.get_new_blocks(count)]

    def reference(self, blocks: Sequence[int]) -> None:
        self.pool.touch([self._blocks[block] for block in blocks])

    def drop(self, blocks: Sequence[int]) -> None:
        self.pool.free_blocks([self._blocks[block] for block in reversed(blocks)])


class VllmPool(PlainPool):
    allocator = VllmBlocks

    def release_blocks(self, blocks: Int32s) -> None:
        # Only vLLM's own answer to the release of a free block says anything about vLLM.
        listed = blocks.tolist()
        if all(0 <= b < self.num_blocks and self.blocks.refcount(b) == 0 for b in listed):
            self.blocks.drop(listed)
        else:
            super().release_blocks(blocks)


def request_of(tokens: list[int], salt: str | None = None) -> Any:
    """What vLLM's block hasher reads of a text request."""
    return SimpleNamespace(
        all_token_ids=tokens,
        _all_token_ids=tokens,
        num_tokens=len(tokens),
        block_hashes=[],
        cache_salt=salt,
        mm_features=[],
        lora_request=None,
        prompt_embeds=None,
    )

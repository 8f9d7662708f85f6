"""How vLLM's KV groups and block numbers map to ours."""

from collections.abc import Sequence

import numpy as np
from vllm.v1.kv_cache_interface import KVCacheConfig

from testbed.core.plan import Ints


class Groups:
    """vLLM orders its groups itself. Ours are the scenario's, without the Mamba groups."""

    def __init__(self, config: KVCacheConfig, kinds: Sequence[object]) -> None:
        layers = [int(group.layer_names[0].split(".")[1]) for group in config.kv_cache_groups]
        attention = [layer for layer, kind in enumerate(kinds) if kind != "mamba"]
        self.attention = [layers.index(layer) for layer in attention]  # vLLM's, for each of ours
        self.mamba = [group for group in range(len(layers)) if group not in self.attention]
        self.windows = [getattr(kinds[layer], "window", None) for layer in attention]
        self.ours = {group: place for place, group in enumerate(self.attention)}


def our_blocks(block_ids: Sequence[int]) -> Ints:
    """vLLM's block 0 is its null block, which this turns into ours."""
    return np.array(block_ids, np.int32) - 1

"""One replica's KV transfers under way, and the KV that its tiers hold."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from testbed.core.outputs import PREFILL, Transfer
from testbed.core.plan import Ints
from testbed.core.request import derive_seed
from testbed.core.step import ModelRunner
from testbed.sim.link import Done, Link


class Source(NamedTuple):
    """Where the KV of a request that was handed over waits."""

    runner: ModelRunner
    tables: Sequence[Ints]  # by KV group


class Transfers:
    def __init__(
        self,
        runner: ModelRunner,
        links: Mapping[tuple[str, str], Link],  # by tier and direction
        tier_blocks: Mapping[str, int],
        seed: int,
    ) -> None:
        self.runner, self.links, self.tier_blocks, self.seed = runner, links, tier_blocks, seed
        self.open: dict[Transfer, bool] = {}  # whether it is going to fail
        self._kv: dict[str, Any] = {}  # by tier: an entry for each block
        self._started = 0

    def start(self, transfer: Transfer, done: Done) -> None:
        link = self.links[transfer.tier, transfer.direction]
        self._started += 1
        number = transfer.handle + 1 if transfer.tier == PREFILL else self._started << 32
        self.open[transfer] = derive_seed(self.seed, number) < link.failure_rate * 2**64
        if transfer.direction == "load" and len(transfer.blocks):
            self.runner.spoil_blocks(transfer.blocks)
        link.send(transfer, done)

    def is_pending(self, transfer: Transfer) -> bool:
        return transfer.held or transfer in self.open

    def copy(self, transfer: Transfer, source: Source | None) -> None:
        if not len(transfer.blocks):
            return
        if source:
            groups = np.zeros_like(transfer.blocks) if transfer.groups is None else transfer.groups
            places = zip(groups.tolist(), transfer.tier_blocks.tolist(), strict=True)
            blocks = np.array([source.tables[group][at] for group, at in places], np.int32)
            self.runner.write_blocks(transfer.blocks, source.runner.read_blocks(blocks))
        elif transfer.direction == "store":
            kv = self.runner.read_blocks(transfer.blocks)
            self._tier(transfer.tier, kv)[transfer.tier_blocks] = kv
        else:
            like = None if transfer.tier in self._kv else self.runner.read_blocks(transfer.blocks)
            kv = self._tier(transfer.tier, like)[transfer.tier_blocks]
            self.runner.write_blocks(transfer.blocks, kv)

    def _tier(self, name: str, like: Any) -> Any:
        """Pages that are never written cost no memory."""
        if name not in self._kv:
            self._kv[name] = np.zeros((self.tier_blocks[name], *like.shape[1:]), like.dtype)
        return self._kv[name]

"""HiCache's copies between the device and the host, as our transfers.

This stands for the GPU's copy streams. Each runs its copies in order, and behind the forwards only
where SGLang has told it to wait for them.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from sglang.srt.mem_cache.l2_transfer import L2Transfer, TransferCompletion
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

from testbed.adapters.sglang.pages import Pages
from testbed.core.errors import InputError
from testbed.core.outputs import Transfer

# Its table of how each device gets host memory. Only a GPU can pin it.
ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)


@dataclass(slots=True)
class Forwards:
    launched: int = 0
    ended: int = 0


@dataclass(slots=True, eq=False)
class Copy:
    """It is also the CUDA event of its end."""

    transfer: Transfer
    after: int  # the forwards that must have ended
    done: bool = False

    def query(self) -> bool:
        return self.done

    def synchronize(self) -> None:
        if not self.done:
            raise InputError("pool.tiers: SGLang blocks on a copy here, which we do not simulate")


class Stream(deque[Copy]):
    def __init__(self, forwards: Forwards) -> None:
        self.forwards, self.after = forwards, 0

    def wait_stream(self, forward_stream: Any) -> None:
        self.after = self.forwards.launched


class CopyEngine:
    """In place of the cache controller's `L2TransferEngine`."""

    def __init__(self, tree: Any, pages: Pages, tier: str) -> None:
        controller = tree.cache_controller
        tree.attn_cp_group = tree.attn_tp_group = None  # there is no other rank to agree with
        self._pages, self._tier, self._anchor = pages, tier, controller.mem_pool_host.anchor_entry
        self.forwards = Forwards()
        self.device_to_host_stream = Stream(self.forwards)
        self.host_to_device_stream = Stream(self.forwards)
        self._streams = self.device_to_host_stream, self.host_to_device_stream
        controller.l2_transfer_engine = self

    @property
    def busy(self) -> bool:
        return any(self._streams)

    def submit_device_to_host(self, parts: list[L2Transfer], after_stream: Any = None) -> Any:
        if after_stream is not None:
            self.device_to_host_stream.wait_stream(after_stream)
        return self._submit(self.device_to_host_stream, "store", parts)

    def submit_host_to_device(self, parts: list[L2Transfer], **_: Any) -> Any:
        return self._submit(self.host_to_device_stream, "load", parts)

    def loads(self) -> list[Transfer]:
        return [copy.transfer for copy in self.host_to_device_stream]

    def startable(self) -> list[Transfer]:
        """Each is returned once."""
        heads = [stream[0] for stream in self._streams if stream]
        due = [c.transfer for c in heads if c.transfer.held and c.after <= self.forwards.ended]
        for transfer in due:
            transfer.held = False
        return due

    def transfer_done(self, transfer: Transfer) -> None:
        self._streams[transfer.direction == "load"].popleft().done = True

    def _submit(
        self, stream: Stream, direction: Literal["load", "store"], parts: list[L2Transfer]
    ) -> Any:
        size, columns = self._pages.size, []
        for part in parts:
            in_window = part.host_pool is not self._anchor.host_pool
            number = [bool(group.window) for group in self._pages.groups].index(in_window)
            slots = part.device_indices[::size].tolist()
            places = part.host_indices.numpy()[::size] // size
            places = places + in_window * self._anchor.host_pool.page_num
            blocks = self._pages.numbered(slots, self._pages.groups[number], size)
            columns.append([blocks, places, np.full_like(places, number)])
        blocks, places, groups = np.concatenate(columns, axis=1).astype(np.int32)
        tokens = max(len(part.device_indices) for part in parts)
        transfer = Transfer(-1, direction, self._tier, blocks, places, 0, tokens, groups, held=True)
        stream.append(copy := Copy(transfer, stream.after))
        return TransferCompletion(copy, copy, timing_enabled=False)

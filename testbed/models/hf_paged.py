"""A Hugging Face model whose attention reads and writes the blocks of a pool."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from testbed.backends.cpu_model import CpuKv
from testbed.core.batch import Batch
from testbed.core.errors import InputError
from testbed.core.plan import Floats, Ints
from testbed.core.pool import SpanPool
from testbed.models.hf import HfModel

_ATTENTION = "testbed_paged"


def _attend(
    module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any
) -> tuple[Any, None]:
    paged: PagedHfModel = options["paged_model"]
    return paged.attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling")), None


AttentionInterface.register(_ATTENTION, _attend)


class PagedHfModel:
    """A step is one flat run of tokens from all rows, as in vLLM.

    Each slot also carries the synthetic model's prefix hash, which is written and copied with its
    keys and values, so that whole tables can be checked exactly.
    """

    def __init__(self, model: HfModel, pool: SpanPool, backend: str) -> None:
        self._model, self._pool, config = model, pool, model.config
        self._device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
        model.network.to(self._device)
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        shape = (0, pool.block_size, config.num_hidden_layers, 2, heads, width)
        self.kv = torch.empty(shape, dtype=torch.float32, device=self._device)
        self.hashes = CpuKv(pool)
        self._reads: list[tuple[slice, Any]] = []  # each live row's tokens and token slots
        self._writes = self._hidden = torch.empty(0)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Any:
        ids, positions, last = self._lay_out(batch)
        self.hashes.write(batch)
        network, config = self._model.network, self._model.network.config
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            hidden = network.base_model(
                ids[None], position_ids=positions[None], use_cache=False, paged_model=self
            ).last_hidden_state
        finally:
            config._attn_implementation = usual
        self._hidden = hidden[0, last]
        logits = network.get_output_embeddings()(self._hidden)
        if self._model.saved:
            self._model.saved.append(logits.cpu().numpy()[batch.rows["samples"] != 0])
        logits[np.flatnonzero(batch.rows["poisoned"]).tolist(), logits.shape[1] // 2] = torch.nan
        return logits if logits.is_cuda else logits.numpy()

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        """Takes [heads, tokens, width] and gives [1, tokens, heads, width]. Writes come first."""
        cache = self.kv.flatten(0, 1)[:, layer]
        cache[self._writes] = torch.stack((key, value)).permute(2, 0, 1, 3)[: len(self._writes)]
        out = torch.zeros_like(query)
        for own, slots in self._reads:
            keys, values = cache[slots].permute(1, 2, 0, 3)
            count = own.stop - own.start
            visible = torch.ones(count, len(slots), dtype=torch.bool, device=self._device)
            out[:, own] = torch.nn.functional.scaled_dot_product_attention(
                query[None, :, own],
                keys[None],
                values[None],
                attn_mask=visible.tril(len(slots) - count) if count > 1 else None,
                scale=scale,
                enable_gqa=True,
            )[0]
        return out.transpose(0, 1)[None].contiguous()

    def embedding(self, row: int) -> Floats:
        return self._hidden[row].cpu().numpy().copy()

    def first_wrong(self, slots: list[int], tokens: list[Ints]) -> tuple[int, int] | None:
        return self.hashes.first_wrong(slots, tokens)

    @torch.inference_mode()
    def copy_blocks(self, sources: Ints, targets: Ints, origin: PagedHfModel) -> None:
        self.hashes.copy_blocks(sources, targets, origin.hashes)
        self._cover(targets)
        origin._cover(sources)
        self.kv[targets.tolist()] = origin.kv[sources.tolist()]

    def _cover(self, blocks: np.ndarray) -> None:
        """Grow up to these blocks. A default pool would take tens of GiB, which few runs use."""
        if (highest := int(blocks.max())) < len(self.kv):
            return
        shape = (min(2 * (highest + 1), self._pool.num_blocks), *self.kv.shape[1:])
        try:
            larger = self.kv.new_empty(shape)
        except RuntimeError as error:
            raise InputError(
                f"{shape[0]} blocks of {self._model.name} take {4 * np.prod(shape) / 2**30:.1f} "
                "GiB, which cannot be allocated: lower pool.num_blocks"
            ) from error
        larger[: len(self.kv)] = self.kv
        self.kv = larger

    def _lay_out(self, batch: Batch) -> tuple[Any, Any, Any]:
        """The step's token ids and positions, and the index of each row's last token."""
        pool, size = self._pool, self._pool.block_size
        ids: list[int] = []
        positions: list[int] = []
        last, writes, self._reads = [], [], []
        for slot, start, count, offset, token in batch.rows[
            ["slot", "length", "count", "offset", "token"]
        ].tolist():
            if slot >= 0:
                known = np.arange(start + count)
                blocks = pool.tables[pool.starts[slot] + known // size].astype(np.int64)
                self._cover(blocks)
                slots = self._tensor(blocks * size + known % size)
                self._reads.append((slice(len(ids), len(ids) + count), slots))
                writes.append(slots[start:])
            ids += batch.chunks[offset : offset + count].tolist() if count > 1 else [token]
            positions += range(start, start + max(count, 1))
            last.append(len(ids) - 1)
        self._writes = torch.cat(writes)
        return self._tensor(ids), self._tensor(positions), self._tensor(last)

    def _tensor(self, values: Any) -> Any:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)

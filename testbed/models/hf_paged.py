"""A Hugging Face model whose attention reads and writes the blocks of a pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface

from testbed.backends.cpu_model import CpuKv, layout
from testbed.core.batch import Batch
from testbed.core.errors import InputError
from testbed.core.plan import NO_TOKEN, Floats, Ints
from testbed.models.hf import HfModel

_ATTENTION = "testbed_paged"


def _attend(
    module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any
) -> tuple[Any, None]:
    paged: PagedHfModel = options["paged_model"]
    return paged.attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling")), None


AttentionInterface.register(_ATTENTION, _attend)


class PagedHfModel(CpuKv):
    """A step is one flat run of tokens from all rows, as in vLLM.

    Each slot also carries the synthetic model's prefix hash, which is written and copied with its
    keys and values, so that whole tables can be checked exactly.
    """

    def __init__(self, model: HfModel, num_blocks: int, block_size: int, backend: str) -> None:
        super().__init__(model.kv_groups, num_blocks, block_size)
        self._model, config = model, model.config
        self._device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
        model.network.to(self._device)
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        shape = (0, block_size, config.num_hidden_layers, 2, heads, width)
        self.keys_values = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._reads: list[tuple[slice, Any]] = []  # each live row's tokens and token slots
        self._writes = self._hidden = torch.empty(0)

    @torch.inference_mode()
    def run(self, batch: Batch) -> tuple[Ints, None]:
        ids, positions, last = self._lay_out(batch)
        self.write(batch)
        network, config = self._model.network, self._model.network.config
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            hidden = network.base_model(
                ids[None], position_ids=positions[None], use_cache=False, paged_model=self
            ).last_hidden_state
        finally:
            config._attn_implementation = usual
        self._hidden = hidden[0, last]
        return np.full((batch.lines, batch.columns), NO_TOKEN, np.int32), None

    @torch.inference_mode()
    def logits(self, batch: Batch, wanted: Sequence[int]) -> Any:
        logits = self._model.network.get_output_embeddings()(self._hidden)
        if self._model.saved:
            sampled = batch.rows["sampled_by"] != layout.NOT_SAMPLED
            self._model.saved.append(logits.cpu().numpy()[sampled])
        logits[np.flatnonzero(batch.rows["poisoned"]).tolist(), logits.shape[1] // 2] = torch.nan
        return logits if logits.is_cuda else logits.numpy()

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        """Takes [heads, tokens, width] and gives [1, tokens, heads, width]. Writes come first."""
        cache = self.keys_values.flatten(0, 1)[:, layer]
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

    def embedding(self, batch: Batch, row: int) -> Floats:
        return self._hidden[row].cpu().numpy().copy()

    def copy_blocks(self, pairs: Ints) -> None:
        self.write_blocks(pairs[:, 1], self.read_blocks(pairs[:, 0]))

    @torch.inference_mode()
    def read_blocks(self, blocks: Ints) -> NDArray[np.uint32]:
        """Each block's hashes, and then the bits of its keys and values."""
        self._cover(blocks)
        floats = self.keys_values[self._tensor(blocks)].flatten(1).cpu().numpy()
        return np.hstack([super().read_blocks(blocks), floats.view(np.uint32)])

    @torch.inference_mode()
    def write_blocks(self, blocks: Ints, kv: NDArray[np.uint32]) -> None:
        super().write_blocks(blocks, kv[:, : self.block_size])
        self._cover(blocks)
        floats = torch.tensor(kv[:, self.block_size :].view(np.float32), device=self._device)
        self.keys_values.flatten(1)[self._tensor(blocks)] = floats

    def _cover(self, blocks: np.ndarray) -> None:
        """Grow up to these blocks. A default pool would take tens of GiB, which few runs use."""
        if (highest := int(blocks.max(initial=0))) < len(self.keys_values):
            return
        shape = (min(2 * (highest + 1), len(self.blocks)), *self.keys_values.shape[1:])
        try:
            larger = self.keys_values.new_empty(shape)
        except RuntimeError as error:
            raise InputError(
                f"{shape[0]} blocks of {self._model.name} take {4 * np.prod(shape) / 2**30:.1f} "
                "GiB, which cannot be allocated: lower pool.num_blocks"
            ) from error
        larger[: len(self.keys_values)] = self.keys_values
        self.keys_values = larger

    def _lay_out(self, batch: Batch) -> tuple[Any, Any, Any]:
        """The step's token ids and positions, and the index of each row's last token."""
        tables, size = batch.tables, self.block_size
        ids: list[int] = []
        positions: list[int] = []
        origins: dict[int, int] = {}  # by slot: where its position 0 would lie among the tokens
        last, writes, self._reads = [], [], []
        fields = batch.rows[["slot", "computed", "count", "offset", "token"]]
        for slot, start, count, offset, token in fields.tolist():
            if slot >= 0 and not count:  # the place of a draft, in an earlier row's chunk
                last.append(origins[slot] + start - 1)
                continue
            if slot >= 0:
                known = np.arange(start + count)
                blocks = tables.tables[tables.starts[slot] + known // size].astype(np.int64)
                self._cover(blocks)
                slots = self._tensor(blocks * size + known % size)
                self._reads.append((slice(len(ids), len(ids) + count), slots))
                writes.append(slots[start:])
                origins[slot] = len(ids) - start
            ids += batch.chunks[offset : offset + count].tolist() if count > 1 else [token]
            positions += range(start, start + max(count, 1))
            last.append(len(ids) - 1)
        self._writes = torch.cat(writes)
        return self._tensor(ids), self._tensor(positions), self._tensor(last)

    def _tensor(self, values: Any) -> Any:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)

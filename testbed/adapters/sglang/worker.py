"""The worker that SGLang's scheduler launches batches on: its own KV pools, and no model."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.layer_setup import ModelLayerInfo
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig, MemoryPoolConfigurator
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from triton.runtime.interpreter import interpreter_builder

from testbed.adapters.sglang.settings import Settings

Forward = Callable[[ScheduleBatch], GenerationBatchResult]

# Triton's interpreter would work out overflow checks, which it asserts only when debugging.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


class _Pools(KVCacheConfigurator):
    """Builds the pools and the allocator, at the scenario's size and not that of free memory."""

    sizes: MemoryPoolConfig

    def _resolve_memory_pool_config(self, free_memory: int) -> tuple[MemoryPoolConfig, None]:
        self.sizes.max_running_requests = self.resolve_max_num_reqs(self.sizes.max_total_num_tokens)
        return self.sizes, None


class _Runner(ModelRunner):
    """What the scheduler reads of a model runner."""

    kv_cache_configurator: KVCacheConfigurator
    attn_backend = decode_cuda_graph_runner = graph_shared_output = None
    prefill_aware_swa = False
    weight_load_mem_usage = 0

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        self.settings = settings
        super().__init__(**arguments)

    def init_torch_distributed(self) -> None:
        self.pp_group, self.tp_group = get_parallel().pp_group, get_parallel().tp_group
        self.pre_model_load_memory = 0

    def initialize(self) -> None:
        config = self.model_config
        self.model = torch.nn.Identity()
        self.dtype = self.kv_cache_dtype = config.dtype
        self.kv_cache_dtype_str = "auto"
        # As its models report it: the tokens before the query's own.
        self.sliding_window_size = self.settings.window - 1 if self.is_hybrid_swa else None
        self.layer_info = ModelLayerInfo(
            start_layer=0,
            end_layer=config.num_hidden_layers,
            num_effective_layers=config.num_hidden_layers,
            swa_attention_layer_ids=config.swa_attention_layer_ids,
            full_attention_layer_ids=config.full_attention_layer_ids,
        )

    def init_kv_cache_configurator(self, draft_parallel_layout: None = None) -> None:
        super().init_kv_cache_configurator(draft_parallel_layout)
        stock = self.kv_cache_configurator
        given = {field.name: getattr(stock, field.name) for field in fields(stock) if field.init}
        self.kv_cache_configurator = _Pools(**given)
        full, window = (pages * self.page_size for pages in self.settings.pages)
        MemoryPoolConfigurator.validate_swa_pool_size(
            window, self.sliding_window_size, self.page_size
        )
        self.kv_cache_configurator.sizes = MemoryPoolConfig(
            max_total_num_tokens=full,
            full_max_total_num_tokens=full if window else None,
            swa_max_total_num_tokens=window or None,
        )

    def _init_post_memory_pool_components(self) -> None:
        self.init_ngram_embedding_manager()

    @property
    def preloaded_weights_bytes(self) -> int:
        return 0

    def init_attention_backends(self) -> None:
        pass

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        pass

    def prewarm_sampling(self) -> None:
        pass


class Worker(TpModelWorker):
    def __init__(
        self,
        settings: Settings,
        model_config: Any,
        forward: Forward,
        **arguments: Any,
    ) -> None:
        self.settings, self.model_config, self._forward = settings, model_config, forward
        super().__init__(**arguments)

    def _init_model_config(self) -> None:
        """The scheduler has read it already."""

    def _init_model_runner(self) -> None:
        self._model_runner = _Runner(
            self.settings,
            model_config=self.model_config,
            mem_fraction_static=get_schedule().mem_fraction_static,
            gpu_id=self.gpu_id,
            nccl_port=self.nccl_port,
            server_args=self.server_args,
        )

    def forward_batch_generation(self, batch: ScheduleBatch, **_: Any) -> GenerationBatchResult:
        return self._forward(batch)


class DraftWorker(BaseSpecWorker):
    """Under speculation the scheduler launches every batch here. Our runner makes the drafts."""

    def __init__(self, target: Worker) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target, None

    def forward_batch_generation(
        self, batch: ScheduleBatch, on_publish: Callable[..., None] | None = None, **_: Any
    ) -> GenerationBatchResult:
        """How many drafts are right is not known yet. The scheduler only relays these values."""
        result = self._target_worker.forward_batch_generation(batch)
        places = result.speculative_num_draft_tokens = self._target_worker.settings.drafts + 1
        result.new_seq_lens = batch.seq_lens + batch.forward_mode.is_decode()
        result.accept_lens = torch.ones_like(batch.seq_lens)
        result.next_draft_input = NgramVerifyInput(
            draft_token_num=places,
            new_seq_lens=result.new_seq_lens,
            accept_tokens=result.next_token_ids.repeat_interleave(places),
            accept_lens=result.accept_lens,
        )
        if on_publish:
            on_publish(result.new_seq_lens)
        return result

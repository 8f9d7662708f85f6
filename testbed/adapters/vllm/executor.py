"""vLLM's step loop under a simulated clock.

The loop blocks on the future of a step. Here it runs in a greenlet, so that blocking hands control
back to the simulation, which resumes it when the step has ended.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MambaSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

TOKEN_BYTES = 4  # of every layer that vLLM is told of: a float16 key and value


class Step:
    """One call of `execute_model`, and the future of its output."""

    def __init__(self, number: int, scheduled: SchedulerOutput) -> None:
        self.number, self.scheduled = number, scheduled
        self.output: ModelRunnerOutput | None = None
        self.unwritten: dict[int, range] = {}  # under `checks: full`, from `UnwrittenKeys`

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        while self.output is None:
            _to_simulation(None)
        return self.output


class SimulatedExecutor(Executor):
    """Describes a model with one layer for each KV group, and collects the steps to run."""

    def _init_executor(self) -> None:
        self.submitted: deque[Step] = deque()
        self.steps = 0
        self.drafts: DraftTokenIds | None = None
        self.check_step: Callable[[Step], None] | None = None

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def check_health(self) -> None:
        pass

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> list[Any]:
        return []  # there are no worker processes to answer

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBHNC"]]

    def determine_available_memory(self) -> list[int]:
        return [2**40]  # `num_gpu_blocks_override` decides

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        groups = self.vllm_config.additional_config["kv_groups"]
        return [{f"layers.{place}.mixer": self._layer(kind) for place, kind in enumerate(groups)}]

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        (self.kv_cache_config,) = kv_cache_configs

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Step:
        self.steps += 1
        step = Step(self.steps, scheduler_output)
        if self.check_step:
            self.check_step(step)
        self.submitted.append(step)
        return step

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Step:
        return self.submitted[-1]

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.drafts

    def _layer(self, kind: str | int) -> Any:
        block_size, caching = self.cache_config.block_size, self.cache_config.enable_prefix_caching
        if kind == "mamba":
            state = MambaSpec(
                block_size=block_size if caching else self.model_config.max_model_len,
                shapes=((block_size * TOKEN_BYTES // 2,),),  # as large as an attention block
                dtypes=(torch.float16,),
            )
            return MambaManager.layer_config(
                state,
                enable_prefix_caching=caching,
                num_speculative_blocks=self.vllm_config.num_speculative_tokens,
            )
        spec = AttentionSpec(
            block_size=block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float16,
            state_content_bytes=TOKEN_BYTES,  # or it makes a tensor each time that it asks
        )
        if kind == "full":
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=kind)


class StepLoop:
    """Runs the turns of `EngineCoreProc`'s busy loop, one at a time."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._loop = greenlet(_turns)
        self.blocked = False  # a turn waits for the oldest step in flight

    def has_work(self) -> bool:
        return bool(self._core.batch_queue) or self._core.scheduler.has_requests()

    def advance(self) -> list[EngineCoreOutput]:
        """Begin a turn or resume the blocked one, until it ends or blocks."""
        outputs = self._loop.switch(self._core)
        self.blocked = outputs is None
        return outputs or []

    def close(self) -> None:
        if self._loop:
            self._loop.throw()
        self._core.step_fn = None  # it closes a cycle, which vLLM has hidden from the collector


def _turns(core: EngineCore) -> None:
    while True:
        by_client, executed = core.step_fn()
        core.post_step(executed)
        _to_simulation([each for batch in (by_client or {}).values() for each in batch.outputs])


def _to_simulation(outputs: list[EngineCoreOutput] | None) -> None:
    simulation = getcurrent().parent
    assert simulation is not None
    simulation.switch(outputs)

"""Turns a scenario into vLLM's configuration, and starts its engine core."""

import copy
import dataclasses
import gc
import itertools
import json
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.v1.engine.core import EngineCore

from testbed.adapters.vllm import connectors
from testbed.adapters.vllm.executor import SimulatedExecutor
from testbed.core.errors import InputError
from testbed.core.plugins import load_plugin
from testbed.scenario.engine_schema import Window
from testbed.scenario.schema import Scenario
from testbed.sim.kinds import Replica

_MODEL_FOLDER = str(Path(__file__).parent / "model")
_LONGEST = 2**30  # tokens, where only windows hold KV and so the pool sets no limit
_DRAFTERS = ("ngram", "eagle", "draft_model")
_started = itertools.count(1)

# vLLM's options that a scenario has a key for.
_SCENARIO_KEYS = {
    "max_num_seqs": "scheduler.max_num_seqs",
    "max_num_batched_tokens": "scheduler.max_num_batched_tokens",
    "max_model_len": "scheduler.max_model_len",
    "policy": "scheduler.policy",
    "async_scheduling": "scheduler.steps_in_flight",
    "async_scheduling_depth": "scheduler.steps_in_flight",
    "stream_interval": "streaming.interval",
    "block_size": "pool.block_size",
    "mamba_block_size": "pool.block_size",
    "enable_prefix_caching": "pool.prefix_cache",
    "num_gpu_blocks_override": "pool.num_blocks",
    "gpu_memory_utilization": "pool.num_blocks",
    "kv_cache_memory_bytes": "pool.memory_gib",
    "kv_offloading_size": "pool.tiers",
    "kv_offloading_backend": "pool.tiers",
    "sliding_window": "model.kv_groups",
    "cache_dtype": "cost.kv",
    "num_speculative_tokens": "speculative.draft_tokens",
}
# vLLM's options that act in its front end or on its GPU worker, neither of which runs here.
_NOT_RUN = (
    *("max_num_queued_reqs", "max_num_queued_tokens", "runner_type", "is_multimodal_model"),
    *("disable_hybrid_kv_cache_manager", "enable_extensible_kv_cache", "is_attention_free"),
    *("use_replayssm", "kv_sharing_fast_prefill"),
)


class TestbedModel(torch.nn.Module):
    """Never built. Registering a class spares vLLM the inspection of a model in a subprocess."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


def start_core(replica: Replica) -> EngineCore:
    """Raises `InputError` for whatever vLLM cannot honour, or itself refuses."""
    scenario = replica.scenario
    _refuse_unsupported(scenario)
    # Each core freezes the heap as it starts, which would keep the garbage of a whole campaign.
    if next(_started) % 4000 == 0:
        gc.unfreeze()
    try:
        core = EngineCore(_vllm_config(replica), SimulatedExecutor, False)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(_explain(error, scenario)) from error
    if core.batch_queue_size != scenario.scheduler.steps_in_flight:
        raise InputError(
            f"scheduler.steps_in_flight: this build of vLLM insists on {core.batch_queue_size}"
        )
    if len(core.scheduler.kv_cache_config.kv_cache_groups) != len(scenario.model.kv_groups):
        raise InputError("model.kv_groups: vLLM merges groups that are alike, so list each once")
    return core


def _refuse_unsupported(scenario: Scenario) -> None:
    limits = scenario.scheduler
    victim = "lowest_priority" if limits.policy == "priority" else "last_admitted"
    if limits.preemption != victim:
        raise InputError(
            f"scheduler.preemption: vLLM's {limits.policy} policy also chooses the victim, "
            f"so set it to {victim}"
        )
    if len(scenario.pool.tiers) > 1:
        raise InputError("pool.tiers: the vllm engine supports one tier, its CPU offloading")
    if all(group == "mamba" for group in scenario.model.kv_groups):
        raise InputError("model.kv_groups needs an attention group, from which the tokens come")
    if scenario.replicas.prefill and "mamba" in scenario.model.kv_groups:
        raise InputError("the vllm engine does not support replicas.prefill with mamba groups")


def _explain(error: ValueError, scenario: Scenario) -> str:
    text = " ".join(str(error).split())
    if "KV cache is needed" in text or "auto-fit" in text:  # its advice is about GPU memory
        length = scenario.scheduler.max_model_len
        longest = f"scheduler.max_model_len = {length} tokens" if length else "any length"
        return (
            f"pool.num_blocks: vLLM needs room for one request of {longest}, "
            f"and {scenario.pool.num_blocks} blocks are too few"
        )
    return f"vLLM refuses this scenario or its engine.args: {text}"


def _vllm_config(replica: Replica) -> VllmConfig:
    scenario, pool, limits = replica.scenario, replica.scenario.pool, replica.scenario.scheduler
    scheduler_fields, cache_fields = _fields(SchedulerConfig), _fields(CacheConfig)
    sections = ("speculative_config", "kv_transfer_config")
    args = _checked(
        scenario.engine.args, "engine.args", {*scheduler_fields, *cache_fields, *sections}
    )
    if isinstance(name := args.get("scheduler_cls"), str):  # as vLLM spells it, or as we do
        args = {
            **args,
            "scheduler_cls": load_plugin(name if ":" in name else ":".join(name.rsplit(".", 1))),
        }
    model = _model_config(replica)
    config = VllmConfig(
        model_config=model,
        cache_config=CacheConfig(
            block_size=pool.block_size,
            num_gpu_blocks_override=int(pool.num_blocks) + 1,  # block 0 is its null block
            enable_prefix_caching=pool.prefix_cache,
            enable_extensible_kv_cache=False,
            **{key: value for key, value in args.items() if key in cache_fields},
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=model.max_model_len,
            is_encoder_decoder=False,
            max_num_seqs=min(limits.max_num_seqs, limits.max_num_batched_tokens),
            max_num_batched_tokens=limits.max_num_batched_tokens,
            policy=limits.policy,
            async_scheduling=limits.steps_in_flight > 1,
            **{key: value for key, value in args.items() if key in scheduler_fields},
        ),
        speculative_config=_speculative_config(scenario, args),
        kv_transfer_config=_transfer_config(replica, args),
        **_worker_sections(),
    )
    # Without a GPU, vLLM has just turned its KV groups off.
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    config.additional_config = {
        "kv_groups": [g.window if isinstance(g, Window) else g for g in scenario.model.kv_groups]
    }
    return config


@cache
def _fields(config: type) -> frozenset[str]:
    names = (field.name for field in dataclasses.fields(config) if field.init)
    return frozenset(names) - {*_NOT_RUN, *_SCENARIO_KEYS}


def _checked(args: object, place: str, known: Collection[str]) -> Mapping[str, Any]:
    if not isinstance(args, Mapping):
        raise InputError(f"{place} should be a mapping")
    for key in args:
        if key in known:
            continue
        if key in _SCENARIO_KEYS:
            raise InputError(f"{place}.{key}: set {_SCENARIO_KEYS[key]} instead")
        if key in _NOT_RUN:
            raise InputError(f"{place}.{key} belongs to a part of vLLM that does not run here")
        raise InputError(f"{place}.{key} is unknown; there are {', '.join(sorted(known))}")
    return args


@cache
def _base_model() -> ModelConfig:
    for architecture in ("TestbedModel", "EagleTestbedModel"):
        ModelRegistry.register_model(architecture, TestbedModel)
    return ModelConfig(model=_MODEL_FOLDER, skip_tokenizer_init=True, enforce_eager=True)


def _parallel_config() -> ParallelConfig:
    return ParallelConfig(distributed_executor_backend=SimulatedExecutor)


@cache
def _worker_sections() -> dict[str, Any]:
    """These are alike in every scenario, and slow to make."""
    config = VllmConfig(
        model_config=copy.copy(_base_model()),
        parallel_config=_parallel_config(),
        device_config=DeviceConfig("cpu"),
    )
    names = ("parallel", "device", "load", "offload", "attention", "kernel", "observability")
    return {f"{name}_config": getattr(config, f"{name}_config") for name in names}


def _model_config(replica: Replica) -> ModelConfig:
    scenario, model = replica.scenario, copy.copy(_base_model())
    longest = replica.max_model_len or _LONGEST
    if scenario.scheduler.max_model_len:
        model.max_model_len = model.original_max_model_len = longest
        return model
    if "full" in scenario.model.kv_groups:
        longest = min(longest, int(scenario.pool.num_blocks) * scenario.pool.block_size)
    model.max_model_len = longest
    # With -1, vLLM searches for the longest request that fits. One full group needs no search.
    model.original_max_model_len = longest if scenario.model.kv_groups == ["full"] else -1
    return model


def _speculative_config(scenario: Scenario, args: Mapping[str, Any]) -> SpeculativeConfig | None:
    """The drafts are ours. The method decides which slots vLLM sets aside for a drafter."""
    place = "engine.args.speculative_config"
    known = ("method", "num_speculative_tokens_per_batch_size")
    given = {"method": "ngram", **_checked(args.get("speculative_config", {}), place, known)}
    if scenario.speculative is None:
        if "speculative_config" in args:
            raise InputError(f"{place} needs the scenario's `speculative`")
        return None
    if given["method"] not in _DRAFTERS:
        raise InputError(f"{place}.method should be one of {', '.join(_DRAFTERS)}")
    given["num_speculative_tokens"] = scenario.speculative.draft_tokens
    return copy.copy(_drafter(json.dumps(given)))


@cache
def _drafter(options_json: str) -> SpeculativeConfig:
    """Cached, since it reads the drafter's config.json."""
    options = json.loads(options_json)
    return SpeculativeConfig(
        model=None if options["method"] == "ngram" else _MODEL_FOLDER,
        target_model_config=_base_model(),
        target_parallel_config=_parallel_config(),
        **options,
    )


def _transfer_config(replica: Replica, args: Mapping[str, Any]) -> KVTransferConfig | None:
    scenario, place = replica.scenario, "engine.args.kv_transfer_config"
    known = ("kv_load_failure_policy", "kv_connector_extra_config")
    given = _checked(args.get("kv_transfer_config", {}), place, known)
    offloading = _checked(
        given.get("kv_connector_extra_config", {}),
        f"{place}.kv_connector_extra_config",
        connectors.OFFLOADING_OPTIONS,
    )
    if offloading and not scenario.pool.tiers:
        raise InputError(f"{place}.kv_connector_extra_config needs pool.tiers")
    if offloading.get("sync_load_budget_bytes") and _loads_can_fail(scenario):
        raise InputError(
            f"{place}: vLLM dies by design when a synchronous load fails, so "
            "sync_load_budget_bytes cannot go with a tier's failure_rate or with fail_transfer"
        )
    chosen = [connectors.offloading(tier.num_blocks, offloading) for tier in scenario.pool.tiers]
    if scenario.replicas.prefill:
        chosen.insert(0, connectors.handoff(replica.prefill_only))
    if not chosen:
        if given:
            raise InputError(f"{place} needs pool.tiers or replicas.prefill")
        return None
    policy = given.get("kv_load_failure_policy", "recompute" if scenario.pool.tiers else "fail")
    return KVTransferConfig(
        **(chosen[0] if len(chosen) == 1 else connectors.several(chosen)),
        kv_load_failure_policy=policy,
    )


def _loads_can_fail(scenario: Scenario) -> bool:
    asked = any(event.action()[0] == "fail_transfer" for event in scenario.events)
    return asked or any(tier.failure_rate for tier in scenario.pool.tiers)

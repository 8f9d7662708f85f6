"""A scenario, as SGLang's server arguments and environment variables."""

import json
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
import triton.language
from sglang.srt.arg_groups.fields.memory import Memory
from sglang.srt.arg_groups.fields.schedule import Schedule
from sglang.srt.environ import envs

from testbed.core.errors import InputError
from testbed.scenario.schema import Scenario
from testbed.sim.kinds import Replica, kv_groups

# Its table has an entry for each token of each request, so the context needs a limit.
DEFAULT_CONTEXT = 131_072
PROMPT_MARGIN = 6  # it rejects a prompt that comes this near to its context length

# The arguments that a key of the scenario decides.
_SCENARIO_KEYS = {
    "page_size": "pool.block_size",
    "max_total_tokens": "pool.num_blocks",
    "mem_fraction_static": "pool.num_blocks",
    "disable_radix_cache": "pool.prefix_cache",
    "max_running_requests": "scheduler.max_num_seqs",
    "chunked_prefill_size": "scheduler.max_num_batched_tokens",
    "disable_overlap_schedule": "scheduler.steps_in_flight",
    "context_length": "scheduler.max_model_len",
    "enable_hierarchical_cache": "pool.tiers",
    "disable_hybrid_swa_memory": "model.kv_groups",
}
# Arguments with one of these in their name need a GPU, a server, a real model or the wall clock.
_UNREACHABLE = (
    *("hicache", "hierarchical", "lmcache", "flexkv", "linker", "hisparse", "engram", "unified"),
    *(
        "page_major",
        "mamba",
        "c128",
        "session",
        "prefill_only",
        "delayer",
        "dynamic",
        "uniboost",
        "recv",
    ),
)
_VARIABLES = (
    "SGLANG_DISABLE_OVERLAP_AFTER_PREFILL",
    "SGLANG_INIT_NEW_TOKEN_RATIO",
    "SGLANG_MIN_NEW_TOKEN_RATIO_FACTOR",
    "SGLANG_NEW_TOKEN_RATIO_DECAY_STEPS",
    "SGLANG_OPT_RELEASE_PREFILL_SWA",
    "SGLANG_RETRACT_DECODE_STEPS",
    "SGLANG_SWA_EVICTION_INTERVAL",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND",
)
_ALWAYS = {
    "SGLANG_USE_PICKLE_IPC": True,  # messages then reach our queues as objects
    "SGLANG_OPT_FREEZE_ENV_READS": False,  # it would last for the rest of the process
    "SGLANG_USE_HND_KVCACHE": True,  # nothing reads its KV, and this layout warms up no kernel
}
_ITS_OWN_CHECKS = {
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": 1,
    "SGLANG_ENABLE_RUNNING_REQS_CHECK": True,
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": True,
}
_TYPES = get_type_hints(Schedule, include_extras=True) | get_type_hints(Memory, include_extras=True)


class Settings(NamedTuple):
    arguments: dict[str, Any]  # of `ServerArgs`
    variables: dict[str, Any]  # by their names in `sglang.srt.environ.envs`
    drafts: int
    window: int  # 0 without a window group
    pages: tuple[int, int]  # of the full-attention pool, and of the window's


def settings_of(replica: Replica) -> Settings:
    scenario = replica.scenario
    given = {name: _checked(name, value) for name, value in scenario.engine.args.items()}
    variables = {name: given.pop(name) for name in _VARIABLES if name in given}
    variables |= _ALWAYS
    if scenario.checks == "full":
        variables |= _ITS_OWN_CHECKS
    window = _window(scenario)
    pages = _pages(scenario, window, given.get("swa_full_tokens_ratio") or 0.8)
    capacity = pages[0] * scenario.pool.block_size
    if capacity <= PROMPT_MARGIN:
        raise InputError(f"pool.num_blocks: SGLang takes no prompt into {capacity} token slots")
    longest = min(replica.max_model_len or DEFAULT_CONTEXT, capacity)
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    arguments = {
        "model_path": str(Path(__file__).parent / "model"),
        "json_model_override_args": json.dumps(
            layers | {"sliding_window": window} if window else {}
        ),
        "context_length": longest + PROMPT_MARGIN,
        "device": "cpu",
        "attention_backend": "torch_native",
        "grammar_backend": "none",
        "skip_tokenizer_init": True,
        "gc_freeze_on_idle_secs": 0,
        "random_seed": scenario.seed % 2**32,
    }
    drafts = scenario.speculative.draft_tokens if scenario.speculative else 0
    if drafts and isinstance(triton.language.sum, triton.JITFunction):
        raise InputError("speculative: set TRITON_INTERPRET=1 before Triton is first imported")
    if drafts:  # this method needs no draft model, and one branch makes its tree a chain
        arguments |= {
            "speculative_algorithm": "NGRAM",
            "speculative_num_draft_tokens": drafts + 1,
            "speculative_ngram_max_bfs_breadth": 1,
        }
    arguments |= _scheduling(scenario, drafts) | _hicache(scenario, pages) | given
    return Settings(arguments, variables, drafts, window, pages)


def may_not_fit(settings: Settings, prompt_len: int, max_tokens: int) -> bool:
    """With room for SGLang's margins: a page for rounding, a spare one, and two steps' drafts."""
    size = settings.arguments["page_size"]
    needed = prompt_len + max(max_tokens + 2 * size, PROMPT_MARGIN) + 2 * (settings.drafts + 1)
    full, window = settings.pages
    return bool(needed > full * size or (window and needed + size > window * size))


def _scheduling(scenario: Scenario, drafts: int) -> dict[str, Any]:
    limits, pool = scenario.scheduler, scenario.pool
    budget = limits.max_num_batched_tokens
    if budget < (least := max(pool.block_size, drafts + 1)):
        raise InputError(
            f"scheduler.max_num_batched_tokens: SGLang needs {least}, as it prefills whole blocks "
            "and verifies all of a row's drafts"
        )
    if pool.eviction not in ("lru", "lfu"):
        raise InputError("the sglang engine does not support a plug-in as pool.eviction")
    by_priority = limits.policy == "priority"
    if limits.preemption == "lowest_priority" and not by_priority:
        raise InputError("scheduler.preemption: SGLang needs policy priority for lowest_priority")
    return {
        "page_size": pool.block_size,
        "disable_radix_cache": not pool.prefix_cache,
        "radix_eviction_policy": pool.eviction,
        # Its own budget counts only prefills.
        "max_running_requests": min(limits.max_num_seqs, budget // (drafts + 1)),
        "chunked_prefill_size": budget - budget % pool.block_size,
        "disable_overlap_schedule": limits.steps_in_flight == 1,
        "enable_priority_scheduling": by_priority,
        "schedule_low_priority_values_first": by_priority,
        "disable_priority_preemption": by_priority,  # the key orders the queue, and no more
        "retraction_policy": "priority" if limits.preemption == "lowest_priority" else "length",
    }


def _hicache(scenario: Scenario, pages: tuple[int, int]) -> dict[str, Any]:
    if not (tiers := scenario.pool.tiers):
        return {}
    if len(tiers) > 1 or tiers[0].failure_rate or not scenario.pool.prefix_cache:
        raise InputError(
            "pool.tiers: the sglang engine takes one tier, HiCache's host memory, which needs "
            "prefix_cache and has no failure_rate"
        )
    # Each pool gets that share of its pages on the host, rounded down, and one more.
    spare = (tiers[0].num_blocks or 0) - sum(map(bool, pages))
    if spare < 0:
        raise InputError("pool.tiers: SGLang needs a block on the host for each KV group")
    return {
        "enable_hierarchical_cache": True,
        "hicache_ratio": (spare + 0.5) / sum(pages),
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
    }


def _checked(name: str, value: Any) -> Any:
    where = f"engine.args.{name}"
    if name in _SCENARIO_KEYS:
        raise InputError(f"{where}: set {_SCENARIO_KEYS[name]} instead")
    if name in _VARIABLES:
        return _converted(where, value, type(getattr(envs, name).default))
    if name not in _TYPES or name.startswith("_"):
        raise InputError(
            f"{where} is none of SGLang's schedule and memory arguments, "
            f"and none of {', '.join(_VARIABLES)}"
        )
    unreachable = any(word in name for word in _UNREACHABLE) and name != "hicache_write_policy"
    if unreachable or value in ("uniboost", "write_back"):
        raise InputError(f"{where}: that part of SGLang cannot run in simulated time on a CPU")
    kind, *notes = get_args(_TYPES[name])
    choices = next((note.choices for note in notes if getattr(note, "choices", None)), None)
    if choices and value not in choices:
        raise InputError(f"{where} must be one of {', '.join(map(str, choices))}")
    return _converted(where, value, kind)


def _converted(where: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from error


def _window(scenario: Scenario) -> int:
    windows = sorted(group.window for group in kv_groups(scenario))
    if windows[0] or len(windows) > 2 or windows[1:] in ([0], [1]):
        raise InputError(
            "model.kv_groups: the sglang engine takes one full group, and at most one window of "
            "2 tokens or more"
        )
    return windows[-1]


def _pages(scenario: Scenario, window: int, ratio: float) -> tuple[int, int]:
    """SGLang divides the memory between its two pools as it starts."""
    blocks = scenario.pool.num_blocks
    if not window:
        return blocks, 0
    if not 0 < ratio <= 1:
        raise InputError("engine.args.swa_full_tokens_ratio must be above 0, and at most 1")
    if not (pages := int(blocks * ratio / (1 + ratio))):
        raise InputError("pool.num_blocks leaves no block for SGLang's window pool")
    return blocks - pages, pages

"""Which features a seed switches on. Most seeds dwell on a few that meet in one part."""

from random import Random

from testbed.tools.fuzz.base import Base

# What a scheduler and its KV cache do. A theme needs its first feature.
SCHEDULER_THEMES = {
    "preemption": ("tiny_pool", "tiny_blocks", "small_steps", "policies", "long_outputs",
                   "long_prompts", "crowd"),
    "priority": ("priority", "tiny_pool", "tiny_blocks", "small_steps", "long_prompts", "crowd"),
    "overtaking": ("priority", "overtaking", "tiny_pool", "tiny_blocks", "long_outputs", "crowd"),
    "overtaken drafts": ("drafts", "priority", "overtaking", "tiny_pool", "tiny_blocks",
                         "long_outputs", "crowd"),
    "cache": ("shared_prefixes", "tiny_blocks", "salts", "weak_hash", "policies", "repeats"),
    "eviction": ("shared_prefixes", "tiny_pool", "procession"),
    "resets": ("resets", "shared_prefixes", "repeats", "long_outputs", "in_flight"),
    "aborts": ("aborts", "in_flight", "shared_prefixes", "small_steps", "tiny_pool"),
    "in flight": ("in_flight", "tiny_pool", "tiny_blocks", "stops", "few_tokens", "crowd",
                  "long_outputs"),
    "drafts": ("drafts", "in_flight", "tiny_pool", "tiny_blocks", "few_tokens", "long_outputs",
               "stops"),
    "limits": ("max_len", "drafts", "in_flight", "small_steps", "end_token"),
    "windows": ("windows", "tiny_blocks", "shared_prefixes", "long_prompts", "small_steps",
                "in_flight", "tiny_pool"),
    "tiers": ("tiers", "repeats", "shared_prefixes", "tiny_pool", "procession", "aborts",
              "failed_loads"),
    "loads in flight": ("tiers", "in_flight", "repeats", "tiny_pool", "tiny_blocks", "stops",
                        "few_tokens", "long_outputs"),
    "loads": ("tiers", "windows", "repeats", "tiny_pool", "procession", "long_prompts",
              "tiny_blocks"),
    "sessions": ("sessions", "tiny_blocks", "tiny_pool", "drafts", "in_flight"),
    "hand-off": ("handoff", "outages", "aborts", "shared_prefixes", "retries"),
    "hand-off in flight": ("handoff", "in_flight", "tiny_pool", "tiny_blocks", "crowd", "aborts",
                           "stops", "few_tokens"),
    "decode side": ("handoff", "windows", "drafts", "tiny_pool", "long_prompts", "small_steps"),
}  # fmt: skip
# What is our own code whichever engine runs, or what only our scheduler has.
OTHER_THEMES = {
    "narrow beams": ("beams", "tiny_pool", "few_tokens", "edits"),
    "many beams": ("beams", "tiny_pool", "tiny_blocks", "stops", "crowd"),
    "forks": ("samples", "aborts", "tiny_pool", "shared_prefixes"),
    "ranking": ("ranking", "small_steps", "crowd", "shared_prefixes", "tiny_pool"),
    "ids": ("id_reuse", "aborts", "timeouts", "batches", "delays", "samples"),
    "dispatch": ("workers", "exceptions", "samples", "crowd"),
    "stopping": ("stops", "few_tokens", "streaming", "thinking", "end_token"),
    "edits": ("filters", "greedy", "edits", "nan_rows", "logprobs", "permuted_rows"),
    "draws": ("filters", "rejection", "samples", "padding", "crowd"),
    "replicas": ("long_outputs", "padding", "aborts", "replicas"),
    "spans": ("long_outputs", "crowd", "tiny_pool", "shared_prefixes", "small_steps"),
    "stops in spans": ("long_outputs", "stops", "end_token", "edits", "logprobs", "streaming"),
}
THEMES = SCHEDULER_THEMES | OTHER_THEMES
# Their states are the rarest in our engine.
TWICE = ("narrow beams", "many beams", "overtaken drafts", "hand-off in flight", "ids", "edits")
# A user's component gets about half of all seeds for the themes that call on it most.
THEMES_OF_COMPONENT = {
    "pool.eviction": ("eviction",),
    "pool.plugin": ("eviction", "cache", "forks", "many beams", "hand-off"),
    "sampler": ("edits", "draws"),
    "scheduler.policy": ("preemption",),
    "scheduler.preemption": ("preemption",),
    "replicas.router": ("replicas", "hand-off"),
}
RARE = ("no_cache", "no_logits", "max_len")
FEATURES = tuple(
    dict.fromkeys(
        name
        for names in (*THEMES.values(), RARE, ("embeddings", "shutdown", "roofline"))
        for name in names
    )
)
SCHEDULER_FEATURES = {"no_cache"}.union(*SCHEDULER_THEMES.values())
# The key without which a feature is pointless.
NEEDS = {
    "beams": "request.beam_width",
    "drafts": "speculative",
    "embeddings": "request.embedding",
    "handoff": "replicas.prefill",
    "in_flight": "scheduler.steps_in_flight",
    "priority": "scheduler.policy=priority",
    "resets": "event.reset_cache",
    "samples": "request.n",
    "sessions": "workload.streams",
    "thinking": "request.max_thinking_tokens",
    "tiers": "pool.tiers",
    "windows": "model.kv_groups",
}


def choose_features(rng: Random, base: Base) -> dict[str, float]:
    """For each feature that is on, the share of requests that use it."""

    def usable(name: str) -> bool:
        return base.allows(NEEDS.get(name, name))

    ours, density = base.engine == "builtin", rng.choice([0.02, 0.05, 0.1, 0.2, 0.4])
    on = {}
    for name in FEATURES:
        rarity = 3 if name in RARE else 1 if ours or name in SCHEDULER_FEATURES else 8
        if rng.random() < density / rarity:
            on[name] = 0.5
    if rng.random() < 0.9:
        themes = [name for key in base.components() for name in THEMES_OF_COMPONENT.get(key, ())]
        if not themes or rng.random() < 0.5:
            themes = [*THEMES, *TWICE] if ours else list(SCHEDULER_THEMES)
        theme = rng.choice([THEMES[name] for name in themes if usable(THEMES[name][0])])
        on |= {name: 0.75 for name in theme if rng.random() < 0.9}
    return {name: share for name, share in on.items() if usable(name)}

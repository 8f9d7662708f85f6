"""Checks a scenario's deployment, and turns sizes in bytes into blocks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario import limits, presets
from testbed.scenario.cost_schema import Roofline
from testbed.scenario.deployment import Deployment
from testbed.scenario.fields import Place
from testbed.scenario.schema import AUTO_BLOCKS, Scenario


class SizeError(Exception):
    def __init__(self, place: Place, problem: str) -> None:
        self.place, self.problem = place, problem


def deployment_problems(scenario: Scenario) -> Iterator[tuple[Place, str]]:
    cost = scenario.cost
    if scenario.version == 1:
        for key in ("weights", "kv", "link"):
            if getattr(cost, key, None):
                yield ("cost", key), "needs `version: 2`, which also corrects the step times"

    def read_model(name: str, weights: Any) -> object:
        if scenario.version == 1:
            return presets.model_shape(name)
        return Deployment.of(Roofline(model=name, weights=weights))

    lookups: dict[Place, Callable[[], object]] = {}
    if isinstance(cost, Roofline):
        lookups["cost", "gpu"] = partial(presets.gpu_preset, cost.gpu)
        lookups["cost", "model"] = partial(read_model, cost.model, cost.weights)
    if scenario.pool.model:
        lookups["pool", "model"] = partial(read_model, scenario.pool.model, "bf16")
    for place, look_up in lookups.items():
        try:
            look_up()
        except InputError as error:
            yield place, str(error)


def in_blocks(scenario: Scenario) -> Scenario:
    """With `num_blocks` for every `auto` and `memory_gib`."""
    pool = scenario.pool

    def from_memory(gib: float, most: int, *place: str | int) -> dict[str, int | None]:
        tokens = gib * 2**30 / _token_bytes(scenario, (*place, "memory_gib"))
        blocks = _within(tokens / pool.block_size, most, (*place, "memory_gib"))
        return {"num_blocks": blocks, "memory_gib": None}

    most, changes = limits.most_blocks(pool.block_size), {}
    if pool.memory_gib is not None:
        changes = from_memory(pool.memory_gib, most, "pool")
    elif pool.num_blocks == AUTO_BLOCKS:
        changes = {"num_blocks": _within(_blocks_that_fit(scenario), most, _NUM_BLOCKS)}
    tiers = [
        tier.model_copy(update=from_memory(gib, limits.POOL_BLOCKS, "pool", "tiers", at))
        if (gib := tier.memory_gib)
        else tier
        for at, tier in enumerate(pool.tiers)
    ]
    sizes: dict[Place, int | None] = {
        ("pool", "tiers", at, "num_blocks"): tier.num_blocks for at, tier in enumerate(tiers)
    }
    sizes |= {_PREFILL_BLOCKS: scenario.replicas.prefill_settings.num_blocks}
    for place, blocks in sizes.items():
        _within(blocks or 1, most, place)
    if tiers:  # a key that is updated counts as given, and the fuzzer holds those fixed
        pool = pool.model_copy(update={"tiers": tiers})
    return scenario.model_copy(update={"pool": pool.model_copy(update=changes)})


_NUM_BLOCKS = ("pool", "num_blocks")
_PREFILL_BLOCKS = ("replicas", "prefill_settings", "num_blocks")


def _token_bytes(scenario: Scenario, place: Place) -> int:
    if not (size := scenario.kv_bytes_per_token()):
        raise SizeError(place, "the model has no attention and so no KV; give a number of blocks")
    return size


def _within(blocks: float, most: int, place: Place) -> int:
    if not 1 <= blocks < most + 1:
        raise SizeError(place, f"makes {blocks:.3g} blocks, but the limit is 1 to {most:,}")
    return int(blocks)


def _blocks_that_fit(scenario: Scenario) -> float:
    cost, groups = scenario.cost, len(scenario.model.kv_groups)
    if not isinstance(cost, Roofline):
        raise SizeError(_NUM_BLOCKS, "`auto` needs the GPU and the model of `cost.kind: roofline`")
    if scenario.pool.model not in (None, cost.model):
        raise SizeError(_NUM_BLOCKS, "`auto` sizes the pool for cost.model; leave pool.model out")
    _token_bytes(scenario, _NUM_BLOCKS)
    deployment = Deployment.of(cost)
    if problem := deployment.why_it_does_not_fit(cost):
        raise SizeError(_NUM_BLOCKS, problem)
    sequences = scenario.scheduler.max_num_seqs
    if scenario.model.kv_groups == ["full"]:
        return deployment.tokens_that_fit(sequences) / scenario.pool.block_size
    # The pool frees windows itself, and a block holds one group's share of the layers.
    token_bytes = sum(deployment.kv_bytes_by_window(deployment.gpus).values()) / groups
    return deployment.kv_room_per_gpu(sequences) / token_bytes / scenario.pool.block_size

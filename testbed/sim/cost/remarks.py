"""What a run's summary says of its deployment, and of what its cost model leaves out."""

from collections.abc import Iterator
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario.cost_schema import Constant, Roofline, Tables
from testbed.scenario.deployment import Deployment
from testbed.scenario.engine_schema import Window
from testbed.scenario.presets import model_config, model_name
from testbed.scenario.schema import Scenario
from testbed.scenario.shapes.quantisation import states_quantised_kv
from testbed.sim.cost.kinds import borrowed_windows
from testbed.sim.cost.profile import Profile

_GPUS_OF_A_NODE = 8


def describe_deployment(scenario: Scenario, longest: int) -> tuple[dict[str, Any], list[str]]:
    """The summary's `deployment` and its notes. `longest` is the longest sequence served."""
    cost, replicas = scenario.cost, scenario.replicas
    facts: dict[str, Any] = {"cost": cost.kind, "replicas": replicas.count}
    facts |= {"prefill_replicas": replicas.prefill} if replicas.prefill else {}
    facts["num_blocks"] = scenario.pool.num_blocks
    notes = list(_unpriced(scenario))
    name = cost.model if isinstance(cost, Roofline) else scenario.pool.model
    if isinstance(cost, Roofline):
        facts |= {"gpu": cost.gpu, "tensor_parallel": cost.tensor_parallel}
    elif isinstance(cost, Tables):
        profile = Profile.of(cost)
        meta = profile.meta()[1] if scenario.version > 1 else {}
        facts |= {key: str(meta[key]) for key in ("gpu", "model") if key in meta}
        facts["tensor_parallel"] = profile.gpus
        notes += _of_tables(scenario, cost, profile, meta)
    if name is None:
        return facts, notes
    facts["model"] = model_name(name)
    try:
        deployment = Deployment.of(cost if isinstance(cost, Roofline) else Roofline(), name)
    except InputError as error:  # `version: 1` reads configs that are refused now
        return facts, [*notes, f"`version: 1` may misread this model: {error}"]
    model = deployment.model
    facts |= {
        "weights": deployment.weights.name,
        "kv": deployment.kv,
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "kv_bytes_per_token": deployment.kv_bytes_per_token,
    }
    if model.context_length and longest > model.context_length:
        notes.append(
            f"sequences of up to {longest:,} tokens were served, but the context length of "
            f"{facts['model']} is {model.context_length:,}; scheduler.max_model_len enforces one"
        )
    if isinstance(cost, Roofline):
        notes += [
            *_of_memory(scenario, cost, deployment),
            *_of_roofline(scenario, cost, deployment),
        ]
    return facts, notes


def _has_windows(scenario: Scenario) -> bool:
    return any(isinstance(group, Window) for group in scenario.model.kv_groups)


def _unpriced(scenario: Scenario) -> Iterator[str]:
    cost, speculative = scenario.cost, scenario.speculative
    if isinstance(cost, Constant):
        if speculative:
            yield "the constant cost model prices neither drafting nor verification"
        return
    if speculative and speculative.method:
        yield "the n-gram lookup of drafts is not priced; their verification is"
    if scenario.scheduler.steps_in_flight > 1 and not cost.overhead_ms:
        yield "cost.overhead_ms is 0, so the steps in flight have no host time to hide"
    if scenario.scheduler.graph_sizes:
        yield "the padding of scheduler.graph_sizes is not priced"
    if "mamba" in scenario.model.kv_groups:
        yield "mamba in model.kv_groups is not priced; only the layers of the cost model are"
    if any(options.guided for _, options in scenario.workload.all_options()):
        yield "the grammars of guided decoding are not priced"


def _of_tables(
    scenario: Scenario, cost: Tables, profile: Profile, meta: dict[str, Any]
) -> Iterator[str]:
    if profile.gpus > 1 and not cost.link:
        yield (
            f"the tables are of {profile.gpus} GPUs, whose communication is not priced, so "
            "latencies are too low: give cost.link and cost.hidden_size"
        )
    if profile.gpus == 1 and cost.link:
        yield "cost.link carries nothing, as the tables are of one GPU"
    if scenario.version == 1:
        if (profile.folder / "skew_fit.csv").exists():
            yield "`version: 1` does not price the uneven contexts that this profile measured"
    elif (profile.folder / "skew_fit.csv").exists() and profile.skew() is None:
        yield "uneven contexts are not priced, as no meta.yaml enables skew_fit for these tables"
    measured = meta.get("engine_effective")
    for key in ("max_num_batched_tokens", "max_num_seqs"):
        most = measured.get(key) if isinstance(measured, dict) else None
        if isinstance(most, int) and getattr(scenario.scheduler, key) > most:
            yield f"the tables end at a {key} of {most:,}, and larger steps are extrapolated"
    if scenario.speculative:
        grid, tokens = meta.get("attention_grid"), 1 + scenario.speculative.draft_tokens
        lengths = grid.get("decode_q_lens") if isinstance(grid, dict) else None
        if not isinstance(lengths, list) or tokens not in lengths:
            yield (
                f"no meta.yaml lists {tokens} among its decode_q_lens, so the attention of "
                "verifying drafts is priced at the nearest length in the tables"
            )
    if _has_windows(scenario):
        yield "the tables do not price the sliding windows of model.kv_groups"


def _of_roofline(scenario: Scenario, cost: Roofline, deployment: Deployment) -> Iterator[str]:
    model, gpus = deployment.model, deployment.gpus
    if scenario.version == 1:
        left_out = {
            "communication between GPUs": gpus > 1,
            "which experts a batch touches": model.expert_layers,
            "sliding windows": _has_windows(scenario) or any(a.window for a in model.attention),
            "layers of different kinds": model.state_bytes or model.blocks != 2 * model.layers,
            "quantised weights": deployment.weights.name != "bf16",
        }
        if names := [name for name, asked in left_out.items() if asked]:
            yield f"`version: 1` does not price {', '.join(names)}; `version: 2` does"
        return
    if cost.kv is None and states_quantised_kv(model_config(cost.model)):
        yield "the checkpoint is made for quantised KV, but KV is priced as bf16; cost.kv sets it"
    if deployment.kv == "bf16" and any(layer.top_k for layer in model.attention):
        yield "the keys of the sparse-attention indexer count as bf16; servers keep them in fp8"
    if borrowed_windows(scenario, deployment):
        yield "cost.model has no sliding windows, so its layers are priced as model.kv_groups"
    if gpus > _GPUS_OF_A_NODE and not cost.link:
        yield f"{gpus} GPUs are priced as one node; cost.link gives a slower network between them"
    if heads := [layer.heads for layer in model.attention if layer.heads % gpus]:
        yield f"a server would refuse to split {heads[0]} attention heads among {gpus} GPUs"


def _of_memory(scenario: Scenario, cost: Roofline, deployment: Deployment) -> Iterator[str]:
    if problem := deployment.why_it_does_not_fit(cost):
        yield problem
        return
    sequences = scenario.scheduler.max_num_seqs
    if (states := deployment.states_that_fit(sequences)) < sequences:
        yield (
            f"half of the KV memory holds the recurrent states of {states:,} sequences, "
            f"but scheduler.max_num_seqs is {sequences:,}"
        )
    pool, growth = scenario.pool, deployment.kv_bytes_by_window(deployment.gpus).get(None, 0)
    pool_bytes = pool.num_blocks * pool.block_size * growth / len(scenario.model.kv_groups)
    left = (deployment.memory_bytes - deployment.weight_bytes) / deployment.gpus
    if pool_bytes > left:
        yield (
            f"the pool takes {pool_bytes / 1e9:,.1f} GB of each GPU, but the weights leave "
            f"{left / 1e9:,.1f} GB; `num_blocks: auto` sizes it"
        )

"""The model runner, which carries out what a scheduler plans."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from testbed.backends import cpu_model
from testbed.backends.cpu_model import spans
from testbed.core.plan import Model, Sampler, Sampling
from testbed.core.step import Speculation
from testbed.models.lengths import LengthsModel
from testbed.models.synthetic import SyntheticModel
from testbed.runners.beams import BeamRanker
from testbed.runners.drafts import NgramProposer, SeededProposer
from testbed.runners.grammars import Grammars
from testbed.runners.lengths import LengthsRunner, LengthsWithoutKv
from testbed.runners.runner import Runner
from testbed.runners.sampler import HostSampler
from testbed.runners.staging import StagedBatch
from testbed.runners.states import RequestStates
from testbed.runners.tables import HostTables
from testbed.sampling import Sampler as BuiltInSampler
from testbed.sampling.arrays import HOST
from testbed.sampling.outside import OutsideSampler
from testbed.sampling.validation import checked_call

__all__ = ["HostTables", "create_runner", "plug_in_sampler"]


def plug_in_sampler(function: Callable[..., Any], name: str) -> Sampler:
    """A user's sampler, given only the arrays and the parameters that it declares."""
    outside = OutsideSampler(function, name)
    return lambda logits, **parameters: outside.sample(checked_call(logits, parameters, HOST))


def create_runner(
    model: Model,
    slots: int,
    num_blocks: int,
    block_size: int,
    backend: str = "cpu",
    *,
    speculation: Speculation | None = None,
    stops: bool = True,
    sampler: Sampler | None = None,
    graph_sizes: Collection[int] = (),
    permute_logits: bool = False,
    batch_type: type[StagedBatch] = StagedBatch,
) -> Runner:
    """The runner of one replica.

    Without `stops` it ends no row but one that fails. `sampler` replaces the built-in one.
    """
    with_kv = not isinstance(model, LengthsModel)
    fused = isinstance(model, SyntheticModel) and sampler is None and not permute_logits

    def in_kernel(sampling: Sampling) -> bool:
        if sampling.beam or sampling.embedding or sampling.guided:
            return False
        usual = sampling.algorithm == "inverse_cdf" and sampling.filter_order != "min_p_first"
        return not with_kv or (fused and usual)

    states = RequestStates(slots, model.vocab_size, in_kernel, edits=with_kv, stops=stops)
    grammars, built_in = Grammars(model), BuiltInSampler(backend if with_kv else "cpu")
    rank_beams: Any = cpu_model.rank_beams
    paged: Any
    host_sampler: Any
    if isinstance(model, LengthsModel):
        paged = host_sampler = LengthsWithoutKv(model, states)
    else:
        paged = _paged_model(model, num_blocks, block_size, backend)
        host_sampler = HostSampler(states, grammars, built_in, sampler)
        if backend != "cpu":
            from testbed.backends.gpu_beams import GpuBeams

            rank_beams = GpuBeams(backend).rank
    proposer, multi_step = None, fused or not with_kv
    if speculation and speculation.acceptance:
        proposer = SeededProposer(states, speculation)
    elif speculation:
        proposer = NgramProposer(states, speculation)
        multi_step = fused and with_kv and backend == "cpu"  # no other loop looks up n-grams
    mode = spans.WITH_KV * with_kv | spans.OWN_POSITIONS * bool(speculation)
    return (Runner if with_kv else LengthsRunner)(
        model,
        paged,
        batch_type(states, mode, graph_sizes),
        host_sampler,
        BeamRanker(states, built_in, rank_beams, edits=with_kv),
        grammars,
        proposer,
        multi_step=multi_step,
        permute_logits=permute_logits and with_kv,
    )


def _paged_model(model: Any, num_blocks: int, block_size: int, backend: str) -> Any:
    if not isinstance(model, SyntheticModel):
        from testbed.models.hf_paged import PagedHfModel

        return PagedHfModel(model, num_blocks, block_size, backend)
    if backend == "cpu":
        return cpu_model.CpuModel(model.shape, model.kv_groups, num_blocks, block_size)
    from testbed.backends.gpu_model import GpuModel

    return GpuModel(model.shape, model.kv_groups, num_blocks, block_size, backend)

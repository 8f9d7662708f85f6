"""Runners carry out the spans that the scheduler plans."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from testbed.backends import cpu_model
from testbed.core.plan import Model, Runner, Sampler, Sequences
from testbed.core.pool import SpanPool
from testbed.models.lengths import LengthsModel
from testbed.models.synthetic import SyntheticModel
from testbed.runners.beams import BeamRanker
from testbed.runners.drawing import Drawer
from testbed.runners.lengths import LengthsRunner
from testbed.runners.paged import PagedRunner
from testbed.runners.staging import StagedBatch
from testbed.sampling import sample
from testbed.sampling.arrays import HOST
from testbed.sampling.outside import OutsideSampler
from testbed.sampling.validation import checked_call


def built_in_sampler(backend: str) -> Sampler:
    return partial(sample, backend=backend)


def plug_in_sampler(function: Callable[..., Any], name: str) -> Sampler:
    """A user's sampler, given only the arrays and the parameters that it declares."""
    outside = OutsideSampler(function, name)
    return lambda logits, **parameters: outside.sample(checked_call(logits, parameters, HOST))


def make_runner(
    model: Model,
    sequences: Sequences,
    pool: SpanPool,
    backend: str,
    *,
    sampler: Sampler | None = None,
    graph_sizes: Collection[int] = (),
    permute_logits: bool = False,
    batch_type: type[StagedBatch] = StagedBatch,
) -> Runner:
    """The runner of one replica. `sampler` replaces the built-in one for every drawn token."""
    if isinstance(model, LengthsModel):
        ranker = BeamRanker(sequences, built_in_sampler("cpu"), cpu_model.rank_beams, edits=False)
        return LengthsRunner(model, sequences, ranker)

    built_in = built_in_sampler(backend)
    rank_beams: Any = cpu_model.rank_beams
    if backend != "cpu":
        from testbed.backends.gpu_beams import GpuBeams

        rank_beams = GpuBeams(backend).rank
    paged = _paged_model(model, pool, backend)
    fused = isinstance(model, SyntheticModel) and sampler is None and not permute_logits
    return PagedRunner(
        paged,
        sequences,
        pool,
        batch_type(sequences, graph_sizes),
        Drawer(sequences, sampler, built_in),
        BeamRanker(sequences, built_in, rank_beams),
        paged.run_steps if fused else None,
        permute_logits,
    )


def _paged_model(model: Any, pool: Any, backend: str) -> Any:
    if not isinstance(model, SyntheticModel):
        from testbed.models.hf_paged import PagedHfModel

        return PagedHfModel(model, pool, backend)
    if backend == "cpu":
        return cpu_model.CpuModel(model.shape, pool)
    from testbed.backends.gpu_model import GpuModel

    return GpuModel(model.shape, pool)

"""Judges each request's drafts, after `sample` has drawn at every place and weighed their rows.

One warp does that. With draft logits, a cluster then draws from the residual max(p - q, 0).
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    count_bits,
    multiply,
    prefetch,
    shared_view,
    strided,
    view,
    wait_for_previous_kernel,
    warp_ballot,
)
from kernels_numba.gpu.runtime import device, f64, i64, launch_bounds, u64

from . import workspace as w
from .call import (
    KEPT_BYTES,
    Logits,
    Logprobs,
    Matrix,
    Output,
    Parameters,
    Patches,
    Settings,
    address_in,
    address_of,
    integer_at,
    item_of,
    read_kept,
    read_settings,
    real_at,
    real_of_lane,
    uniform,
    write_top,
)
from .cluster import block_in_cluster, cluster_index, cluster_reclaim
from .collect import open_workspace
from .exact import MASKED, flush
from .residual import (
    Distributions,
    distributions_of,
    draw_from_residual,
    if_kept,
    load_distributions,
    p_of,
    q_of,
    store_distributions,
)
from .row import logit, logprob_of, open_row
from .variant import THREADS

_ACCEPTANCE_ROUND = 1 << 31


class Drafts(NamedTuple):
    tokens: Matrix
    logits: Logits  # no address: the drafts are compared with the draws
    format: int
    aligned: int
    kept: int


class Verified(NamedTuple):
    tokens: int
    counts: int
    ok: int


class _Call(NamedTuple):
    logits: Logits
    parameters: Parameters
    edits: Patches
    kept: int
    drawn: int
    drafts: Drafts
    f: Settings
    request: int
    weighs: bool


@device
def _at(c: _Call, place: int) -> Output:
    return Output(c.request * c.logits.places + place, c.request, place)


@device
def _drafted(c: _Call, place: int) -> Any:
    return read_kept(c.drafts.kept, c.request * (c.logits.places - 1) + place)


@device
def _fails(c: _Call, place: int, n: int) -> bool:
    failed = read_kept(c.kept, _at(c, place).number).total == 0
    return failed or (c.weighs and place < n and _drafted(c, place).total == 0)


@device
def _distributions(c: _Call, place: int) -> Distributions:
    at, drafts = _at(c, place), c.drafts
    layout = address_of(drafts.logits, at), drafts.format | drafts.logits.item_stride << 8
    row, target = open_row(c.logits, c.edits, at), read_kept(c.kept, at.number)
    return distributions_of(
        row, layout, drafts.aligned, c.f.temperature, target, _drafted(c, place)
    )


@device
def _accepts(c: _Call, place: int, token: int) -> bool:
    if not c.weighs:
        return view(c.drawn, np.int32)[_at(c, place).number] == token
    d = _distributions(c, place)
    store_distributions(d, place)
    p = p_of(d, if_kept(d, logit(d.row, token), token))
    q = q_of(d, real_at(d.draft, token, i64(0)))
    u = f64(u64(uniform(c.f, c.parameters, c.request, place, i64(_ACCEPTANCE_ROUND)))) * 2.0**-64
    return multiply(u, f64(q)) < f64(p)


@device
def _lanes_before(votes: Any) -> int:
    """The number of the first lane that voted; 32 if none did."""
    return i64(count_bits(~i64(votes) & (i64(votes) - 1)))


@device
def _judge(c: _Call) -> tuple[int, int]:
    """How many drafts the request has, and the place at which it ends. That is -1 if it fails."""
    n = integer_at(c.logits.draft_len, c.request, i64(0))
    if not 0 <= n < c.logits.places:
        return i64(0), i64(-1)
    for first in strided(0, n, WARP):
        place = first + lane_id()
        token = item_of(c.drafts.tokens, c.request, place) if place < n else i64(0)
        padding = _lanes_before(warp_ballot(token < 0))
        n = min(n, first + padding) if padding < WARP else n
        if warp_ballot(place < n and token >= c.logits.vocab):
            return n, i64(-1)
    last = n
    for first in strided(0, n, WARP):
        place, ends = first + lane_id(), False
        if place < last:
            token = item_of(c.drafts.tokens, c.request, place)
            ends = _fails(c, place, n) or not _accepts(c, place, token)
        accepted = _lanes_before(warp_ballot(ends))
        last = first + accepted if accepted < WARP else last
    return n, i64(-1) if _fails(c, last, n) else last


@device
def _write(c: _Call, last: int, residual_token: int, logprobs: Logprobs, out: Verified) -> None:
    k, total = c.logits.places - 1, real_at(logprobs.earlier, c.request, i64(0))
    for first in strided(0, k + 1, WARP):
        place, token, value = first + lane_id(), i64(-1), MASKED
        at = _at(c, place)
        if place < last:
            token = item_of(c.drafts.tokens, c.request, place)
        elif place == last:
            drawn = i64(view(c.drawn, np.int32)[at.number])
            token = residual_token if residual_token >= 0 else drawn
        if place <= k:
            view(out.tokens, np.int32)[at.number] = token
        if logprobs.drawn:
            if token >= 0:
                row, kept = open_row(c.logits, c.edits, at), read_kept(c.kept, at.number)
                value = logprob_of(row, token, kept, logprobs.raw, c.f.temperature)
            if place <= k:
                view(logprobs.drawn, np.float32)[at.number] = value
            for lane in strided(0, min(WARP, last + 1 - first), 1):
                total = flush(total) + real_of_lane(value, lane)
    if lane_id() == 0:
        view(out.counts, np.int32)[c.request] = last + 1
        view(out.ok, np.uint8)[c.request] = last >= 0
        if logprobs.cumulative:
            view(logprobs.cumulative, np.float32)[c.request] = MASKED if last < 0 else total
    for i in strided(lane_id(), (k - last) * logprobs.top, WARP):
        write_top(logprobs, _at(c, last + 1).number, i, i64(-1), MASKED)


@launch_bounds(THREADS)
def verify(
    logits: Logits,
    parameters: Parameters,
    edits: Patches,
    all_kept: int,
    drawn: int,
    drafts: Drafts,
    logprobs: Logprobs,
    out: Verified,
) -> None:
    """`drawn` holds the tokens of `sample`. Without draft logits a block is one warp."""
    request = cluster_index()
    if drafts.logits.address:
        open_workspace()
    wait_for_previous_kernel()
    place, k = w.thread_id(), logits.places - 1
    if place <= k:  # the judge would otherwise wait for each of these in turn
        prefetch(all_kept + KEPT_BYTES * (request * (k + 1) + place))
        prefetch(drawn + 4 * (request * (k + 1) + place))
    if place < k:
        prefetch(address_in(drafts.tokens.first, request) + place * drafts.tokens.item_stride)
        if drafts.kept:
            prefetch(drafts.kept + KEPT_BYTES * (request * k + place))
    f = read_settings(parameters, Output(i64(0), request, i64(0)), logits.vocab)
    weighs = drafts.logits.address != 0 and not f.greedy
    c = _Call(logits, parameters, edits, all_kept, drawn, drafts, f, request, weighs)
    n, last, rejected, residual_token = i64(0), i64(-1), i64(-1), i64(-1)
    if warp_id() == 0:
        n, last = _judge(c)
    if weighs:
        if w.thread_id() == 0:
            shared_view(w.NOTES, np.int64)[w.CHOSEN] = last if last < n else -1
        w.barrier()
        rejected = shared_view(w.NOTES, np.int64)[w.CHOSEN]
    if rejected >= 0:
        if w.thread_id() == THREADS - 1:
            u = uniform(f, parameters, request, rejected, parameters.round)
            shared_view(w.NOTES, np.int64)[w.UNIFORM] = u
        residual_token = draw_from_residual(load_distributions(rejected))
    else:
        cluster_reclaim()
    if warp_id() == 0 and block_in_cluster() == 0:
        _write(c, last, residual_token, logprobs, out)

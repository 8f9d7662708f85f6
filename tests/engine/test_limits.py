"""What the engine refuses, and what it reports without being asked."""

import numpy as np
import pytest

from testbed.core.errors import InputError
from tests.support.runs import column, digests, request, simulate

CHEAP = {"checks": "cheap", "model": {"kind": "lengths"}}


def test_steps_that_would_overflow_the_clock_are_refused():
    sections = {"cost": {"kind": "constant", "step_ms": 3_600_000}, "pool": {"num_blocks": 200_000}}
    with pytest.raises(InputError, match="where the clock ends"):
        simulate(request("a", 1, 3_000_000), **CHEAP, **sections)


def test_retries_that_would_overflow_the_clock_are_refused():
    forever = request("a", timeout_ms=1e10, retries=1000)
    with pytest.raises(InputError, match="where the clock ends"):
        simulate(forever, **CHEAP, delays={"tokenize_ms": 1e10})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"pool": {"plugin": "testbed.pool:PlainPool"}, "faults": ["cow_skipped"]}, "pool.plugin"),
        ({"sampler": "testbed:sample", "faults": ["greedy_hides_nan"]}, "that sampler replaces"),
        ({"engine": {"args": {"a": 1}}}, "builtin engine does not support engine.args"),
        ({"model": {"kv_groups": ["full", "mamba"]}}, "does not support mamba"),
    ],
)
def test_what_would_be_dropped_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        simulate(request("a"), **sections)


@pytest.mark.parametrize("interval", [1, 3])
@pytest.mark.parametrize("drafts", [None, {"draft_tokens": 2, "acceptance": 0.5}])
def test_inter_token_latency_needs_no_chunks(interval, drafts):
    requests = [
        request(f"r{i}", 40, 30, at_ms=23 * i, abort_after_ms=90 + 50 * i) for i in range(6)
    ]
    requests.append(request("whole", stream=False))
    sections = {"pool": {"num_blocks": 9}, "speculative": drafts, "checks": "cheap"}
    plain = simulate(*requests, **sections, streaming={"interval": interval})
    saved = simulate(*requests, **sections, streaming={"interval": interval, "save_chunks": True})
    chunks = saved.chunks[saved.chunks.tokens.map(len) > 0]
    gaps = chunks.groupby("id").time_ms.diff().dropna()
    wanted = [gaps.mean(), *np.percentile(gaps, [50, 90, 99])]
    assert list(plain.summary["itl_ms"].values()) == pytest.approx(wanted)


def test_a_request_is_admitted_when_its_first_step_is_planned():
    requests = request("a", 4, 3), request("b", 4, 1, at_ms=1), request("gone", abort_after_ms=2)
    admitted = column(simulate(*requests, scheduler={"max_num_seqs": 1}), "admitted_ms")
    assert (admitted["a"], admitted["b"]) == (0, 30) and np.isnan(admitted["gone"])


def test_steps_in_flight_change_no_token_under_pressure(backend):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    requests = [
        request("samples", 20, 6, n=2),
        request("beams", 12, 5, beam_width=2),
        request("stops", 14, 9, stop_token_ids=[1], sampling={"allowed_tokens": [1, 2, 3, 4]}),
        request("long", 15, 8, at_ms=15),
    ]
    pool = {"num_blocks": 12, "block_size": 4}
    ahead = simulate(*requests, backend=backend, pool=pool, scheduler={"steps_in_flight": 2})
    assert ahead.summary["preemptions"]
    assert digests(ahead)[1] == digests(simulate(*requests))[1]
    assert digests(ahead) == digests(
        simulate(*requests, pool=pool, scheduler={"steps_in_flight": 2})
    )

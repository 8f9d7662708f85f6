"""Users' pools and policies inside a simulation."""

import numpy as np
import pytest

import testbed
from testbed.pool import PlainPool, create_pool


def summary(backend="cpu", **pool):
    prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 7]]
    requests = [{"id": f"r{i}", "prompt": p, "max_tokens": 4} for i, p in enumerate(prompts)]
    scenario = {
        "model": {"vocab_size": 16},
        "pool": {"num_blocks": 7, "block_size": 2, **pool},
        "workload": {"requests": [*requests[:2], requests[2] | {"n": 2}]},
    }
    return testbed.run(scenario, backend=backend, allow_plugins=True).summary


def test_the_plain_pool_as_a_plug_in_gives_the_digest_of_the_built_in_one(backend):
    if not backend.real and backend == "numba-cuda":
        pytest.skip("too slow in Numba's simulator")
    built_in = summary()
    assert built_in["preemptions"] and built_in["cached_tokens"]
    assert summary(backend, plugin="testbed.pool:PlainPool")["digest"] == built_in["digest"]


def test_a_table_that_leaves_the_pool_never_reaches_a_kernel():
    class OffByOne(PlainPool):
        def table(self, seq):
            return super().table(seq) + 1

    pool = create_pool(2, 1, custom=OffByOne)
    with pytest.raises(testbed.InvariantError, match=r"block 2.*table\(0\)"):
        pool.extend(np.array([0], np.int32), np.array([2], np.int32))


def test_a_plug_in_pool_takes_no_eviction_policy():
    with pytest.raises(testbed.InputError, match="eviction"):
        summary(plugin="testbed.pool:PlainPool", eviction="lfu")

"""Small runs and a sweep, made once."""

import pytest

import testbed

HOSTILE_IDS = [
    "<img src=x onerror=alert(1)>",
    "$\\frac{$",
    "=1+1",
    "\x1b]0;title\x07[bold]",
    "请求\u202e\nnext",
    '"></td><script>alert(2)</script>',
]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="session")
def two_bursts():
    """Steps of 10 ms: a and b from 0 to 100 ms, then c alone from 900 to 1,000 ms."""
    requests = [
        {"id": name, "at_ms": at_ms, "prompt_len": 20, "max_tokens": 10}
        for name, at_ms in (("a", 0), ("b", 0), ("c", 900))
    ]
    scenario = {
        "pool": {"num_blocks": 50},
        "cost": {"kind": "constant", "step_ms": 10},
        "workload": {"requests": requests},
    }
    return testbed.run(scenario, "cpu")


@pytest.fixture(scope="session")
def crowded(folder):
    """Two replicas with shared prefixes, queues, preemptions and timeouts."""
    stream = {
        "rate": 150,
        "count": 300,
        "prompt_len": {"min": 40, "max": 90},
        "max_tokens": {"min": 1, "max": 60},
        "prefix": {"length": 32, "groups": 2},
        "timeout_ms": 1500,
    }
    scenario = {
        "model": {"kind": "lengths"},
        "pool": {"num_blocks": 40},
        "replicas": {"count": 2},
        "workload": {"streams": [stream]},
    }
    return testbed.run(scenario, "cpu", out=folder / "crowded")


@pytest.fixture(scope="session")
def hostile(folder):
    """Every other request is rejected, so that the ids reach the notes as well."""
    requests = [
        {"id": name, "prompt_len": 900 if at % 2 else 20, "max_tokens": 3}
        for at, name in enumerate(HOSTILE_IDS)
    ]
    scenario = {
        "description": "</p><script>alert(3)</script>",
        "pool": {"num_blocks": 20},
        "workload": {"requests": requests},
    }
    return testbed.run(scenario, "cpu", out=folder / "_$<b>\x1b[2J$")


@pytest.fixture(scope="session")
def swept(folder):
    """A pool of no blocks is a point that fails."""
    stream = {"rate": 100, "count": 30, "prompt_len": 60, "max_tokens": 20}
    scenario = {"model": {"kind": "lengths"}, "workload": {"streams": [stream]}}
    vary = {"pool.num_blocks": [400, 0, 20], "description": ["=1+1", "<i>$x^$"]}
    return testbed.sweep(scenario, vary, seeds=2, out=folder / "sweep", backend="cpu", workers=1)

"""The cells of `testbed bench sampler`, and the host time of each way to call ours."""

import time

import pytest

import testbed
from testbed.tools.bench import cells
from testbed.tools.bench import sampler as bench

DEVICES = [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]


def measure(record, chosen, on_gpu):
    for found in bench.measure(chosen, bench.entries(on_gpu)):
        case = {name: found[0][name] for name in cells.Cell._fields}
        case["device"] = "gpu" if on_gpu else "cpu"
        record("sampler", "floor", found[0]["floor_us"], "us", **case)
        for each in found:
            assert each["ok"] or each["role"] == bench.PEER, each
            if each["ok"]:
                record(
                    "sampler",
                    each["sampler"],
                    each["us"],
                    "us",
                    clock="device" if on_gpu else "wall",
                    **case,
                )
            if each["ok"] and on_gpu:
                record("sampler.host", each["sampler"], each["host_us"], "us", **case)


@pytest.mark.parametrize("on_gpu", DEVICES)
def test_standard_cells(record, on_gpu):
    measure(record, cells.standard(on_gpu, "bfloat16" if on_gpu else "float32"), on_gpu)


@pytest.mark.parametrize("on_gpu", DEVICES)
def test_real_logits(record, data, on_gpu):
    rows = cells.AWKWARD_BATCHES if on_gpu else [64]
    files = map(str, sorted((data / "logits").glob("*.npy")))
    measure(record, cells.grid([1], ["float32"], rows, files, cells.USUAL_FILTERS), on_gpu)


@pytest.mark.gpu
def test_host_time(record, gpu_backend):
    """In turns, beside torch's smallest operation, since a shared host's speed drifts."""
    torch = pytest.importorskip("torch")
    logits, numbers = torch.randn(8, 128_256).bfloat16().cuda(), torch.arange(8).cuda()
    given = {"top_k": 50, "top_p": torch.full((8,), 0.9).cuda(), "seed": numbers}
    sampler = testbed.Sampler(gpu_backend, **given)
    out = sampler(logits)
    calls = {
        "Sampler": lambda: sampler(logits),
        "Sampler with out": lambda: sampler(logits, out=out),
        "sample": lambda: testbed.sample(logits, backend=gpu_backend, **given),
        "torch.add": lambda: numbers + 1,
    }
    times = {name: [] for name in calls}
    for _ in range(101):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(50):
                call()
            times[name].append((time.perf_counter() - started) / 50 * 1e6)
    for name, each in times.items():
        record("sampler.call", gpu_backend, each, "us", through=name)

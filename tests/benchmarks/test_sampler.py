"""The cells of `testbed bench sampler`, and the host time of each way to call ours."""

import time

import pytest

import testbed
from testbed.tools.bench import cells
from testbed.tools.bench import sampler as bench
from testbed.tools.bench.entries import PEER, entries

DEVICES = [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]


def measure(record, chosen, on_gpu):
    records = []
    for found in bench.measure(chosen, entries(on_gpu)):
        records += found
        for name, subject, values, unit, clock, case in bench.figures_of(found):
            record(name, subject, values, unit, clock=clock, **case)
    assert not [each for each in records if not each["ok"] and each["role"] != PEER]
    return bench.table_of(records)


@pytest.mark.parametrize("suite", bench.SUITES)
@pytest.mark.parametrize("on_gpu", DEVICES)
def test_suite(record, on_gpu, suite):
    results = measure(record, bench.suite(suite, on_gpu), on_gpu)
    for (_, subject), mean, _, count in bench.speedups(results).itertuples():
        case = {"suite": suite, "cells": count, "device": "gpu" if on_gpu else "cpu"}
        record("sampler.mean_speedup", subject, mean, "x", **case)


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

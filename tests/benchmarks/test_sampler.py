"""The cells of `testbed bench sampler`."""

import pytest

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
                record("sampler", each["sampler"], each["us"], "us", **case)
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

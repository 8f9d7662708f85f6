"""The simulator as a whole: beside NVIDIA Dynamo's replay, at scale, and with parallel dispatch.

Dynamo (`pip install ai-dynamo-runtime==1.6.1`) runs in this Python, or in the one that
TESTBED_DYNAMO_PYTHON names. Without it, our times stand alone.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from itertools import count, islice

import pandas as pd
import pytest

import testbed
from testbed.models import load_model
from testbed.scenario.read import read_scenario
from testbed.scenario.workload import Workload

AZURE = "traces/AzureLLMInferenceTrace_conv.csv"
LENGTHS = {"model": {"kind": "lengths"}}

DYNAMO = """
import sys, time
from dynamo._core import run_mocker_trace_replay as replay
engine = dict(block_size=16, num_gpu_blocks=28000, max_num_seqs=256, max_num_batched_tokens=2048)
for _ in range(2):  # the second is warm
    started = time.process_time()
    summary = replay([sys.argv[1]], extra_engine_args={"engine": engine}, num_workers=1,
                     replay_mode="offline", trace_block_size=512).summary
    seconds = time.process_time() - started
print(seconds, summary["total_output_tokens"])
"""

# Linux reports the peak of this program alone here; `ru_maxrss` would count the parent's too.
MEASURED_RUN = """
import json, re, sys, time, testbed
summary = testbed.run(json.loads(sys.argv[1]), "cpu", out=sys.argv[2]).summary
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(summary["requests"], time.process_time(), int(peak_kb) / 1e6)
"""


def timed(scenario, backend="cpu", overrides=None, wall=False, **options):
    """One thread does a CPU run, so its CPU time is its wall time on an idle machine."""
    clock = time.perf_counter if wall or backend != "cpu" else time.process_time
    started = clock()
    summary = testbed.run(scenario, backend, overrides, **options).summary
    return clock() - started, summary


@functools.cache
def cpu_digest(scenario, trace=None):
    return timed(scenario, trace=trace)[1]["digest"]


def warm_up(backend="cpu", overrides=None):
    timed("chat", backend, {"workload.streams.0.count": 50, **(overrides or {})})


def python(code, *arguments, executable=sys.executable):
    """The numbers on the last line that a program prints."""
    command = [executable, "-c", code, *map(str, arguments)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(word) for word in printed.splitlines()[-1].split()]


def write_for_dynamo(trace, path):
    """The trace in Mooncake's format, in which no two prompts share a block."""
    requests = Workload(read_scenario("chat", trace=trace)).requests(load_model("lengths"))
    hash_ids = count()
    with path.open("w") as file:
        for request in requests:
            row = {
                "timestamp": round(request.arrival_ns / 1e6),
                "input_length": request.prompt_len,
                "output_length": request.max_tokens,
                "hash_ids": list(islice(hash_ids, -(-request.prompt_len // 512))),
            }
            print(json.dumps(row), file=file)


def test_the_azure_hour_beside_dynamo(record, data, tmp_path):
    here = sys.executable if importlib.util.find_spec("dynamo") else None
    dynamo = os.environ.get("TESTBED_DYNAMO_PYTHON", here)
    models, best = {"lengths": LENGTHS, "synthetic": {}}, {}
    write_for_dynamo(data / AZURE, tmp_path / "azure.jsonl")
    for overrides in models.values():
        warm_up("cpu", overrides)
    for _ in range(3):  # in turns, so that all meet the same machine
        for name, overrides in models.items():
            seconds, summary = timed("chat", "cpu", overrides, trace=data / AZURE)
            assert summary["output_tokens"] == 4_088_665
            best[name] = min(seconds, best.get(name, seconds))
        if dynamo:
            seconds, tokens = python(DYNAMO, tmp_path / "azure.jsonl", executable=dynamo)
            assert tokens == 4_088_665
            best["dynamo"] = min(seconds, best.get("dynamo", seconds))
    for name in models:
        record("simulator.azure", "cpu", best[name], "s", model=name, vocab=256)
        if dynamo:
            record("simulator.azure", "dynamo", best["dynamo"], "s", model=name, vocab=256)


@pytest.mark.gpu
def test_the_azure_hour_on_a_gpu(record, data, gpu_backend):
    warm_up(gpu_backend)
    seconds, summary = timed("chat", gpu_backend, trace=data / AZURE)
    assert summary["digest"] == cpu_digest("chat", data / AZURE)
    record("simulator.azure", gpu_backend, seconds, "s", model="synthetic", vocab=256)


@pytest.mark.gpu
def test_the_azure_hour_with_a_real_vocabulary(record, data):
    large = {"model.vocab_size": 128_256}
    warm_up("cupy", large)
    seconds, summary = timed("chat", "cupy", large, trace=data / AZURE)
    assert (summary["output_tokens"], summary["leaked_blocks"]) == (4_088_665, 0)
    record("simulator.azure", "cupy", seconds, "s", model="synthetic", vocab=128_256)


def test_beams_under_pressure(record, backend):
    if not backend.real:
        pytest.skip("needs a GPU")
    timed("beam-search", backend)
    seconds, summary = timed("beam-pressure", backend)
    assert not summary["unmet"]
    if backend != "cpu":
        assert summary["digest"] == cpu_digest("beam-pressure")
    record("simulator.beams", backend, seconds, "s", requests=summary["requests"])


def test_ten_times_the_trace(record, data, tmp_path):
    hour = pd.read_csv(data / AZURE, parse_dates=["TIMESTAMP"])
    warm_up("cpu", LENGTHS)
    for times in (1, 10):
        later = (hour["TIMESTAMP"] + pd.Timedelta(hours=n) for n in range(times))
        path = tmp_path / f"{times}.csv"
        pd.concat(hour.assign(TIMESTAMP=stamps) for stamps in later).to_csv(path, index=False)
        seconds, summary = timed("chat", "cpu", LENGTHS, trace=path, out=tmp_path / "run")
        record("simulator.scaling", "cpu", seconds, "s", requests=summary["requests"])


@pytest.mark.parametrize("waiting", [1_000, 10_000, 100_000])
def test_a_long_queue(record, waiting):
    stream = {"rate": 1e9, "count": waiting, "prompt_len": 200, "max_tokens": {"max": 200}}
    warm_up("cpu", LENGTHS)
    seconds, _ = timed(LENGTHS | {"workload": {"streams": [stream]}})
    record("simulator.queue", "cpu", seconds / waiting * 1e6, "us", waiting=waiting)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("load", "rate"), [("steady", 40), ("all_at_once", 1e9)])
def test_a_million_requests(record, tmp_path, load, rate):
    stream = {"rate": rate, "count": 10**6, "prompt_len": 200, "max_tokens": {"max": 100}}
    scenario = json.dumps(LENGTHS | {"workload": {"streams": [stream]}})
    requests, seconds, peak_gb = python(MEASURED_RUN, scenario, tmp_path / "run")
    assert requests == 10**6
    record("simulator.million", "cpu", seconds, "s", load=load)
    record("simulator.million", "cpu", peak_gb, "GB", load=load)


def test_mooncake_in_small_blocks(record, data):
    warm_up("cpu", LENGTHS)
    seconds, summary = timed(
        "chat", "cpu", LENGTHS, trace=data / "traces/mooncake_conversation.jsonl"
    )
    assert summary["outcomes"]["length"] == 12_031
    record("simulator.mooncake", "cpu", seconds, "s", block_size=16)


@pytest.mark.parametrize("rows", [8, 256])
def test_dispatch(record, backend, rows):
    """The time of a whole step, with a stop string to look for in every row."""
    if not backend.real:
        pytest.skip("needs a GPU")
    stream = {"rate": 1e9, "count": rows, "prompt_len": 4, "max_tokens": 60, "stop": ["THE END"]}
    scenario, digests = {"workload": {"streams": [stream]}}, set()
    for workers in (0, 2, 8):
        runs = [timed(scenario, backend, {"dispatch.workers": workers}, True) for _ in range(5)]
        seconds, summary = min(runs, key=lambda run: run[0])
        digests.add(summary["digest"])
        step_us = seconds / summary["steps"] * 1e6
        record("simulator.dispatch", backend, step_us, "us", rows=rows, workers=workers)
    assert len(digests) == 1

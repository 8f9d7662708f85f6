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


def summary_of(scenario, backend="cpu", overrides=None, **options):
    return testbed.run(scenario, backend, overrides, **options).summary


@pytest.fixture
def timed_run(timed):
    """A CPU run keeps one core busy, so its CPU time is about its wall time on an idle machine."""

    def run(name, scenario, backend="cpu", overrides=None, options=None, unit="s", **keywords):
        work = functools.partial(summary_of, scenario, backend, overrides, **options or {})
        timing = {"rounds": 1, "clock": "cpu" if backend == "cpu" else "wall"}
        return timed(f"simulator.{name}", backend, work, unit, **timing | keywords)

    return run


@functools.cache
def cpu_digest(scenario, trace=None):
    return summary_of(scenario, trace=trace)["digest"]


def warm_up(backend="cpu", overrides=None):
    summary_of("chat", backend, {"workload.streams.0.count": 50, **(overrides or {})})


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


def test_the_azure_hour_beside_dynamo(timed_run, record, data, tmp_path):
    here = sys.executable if importlib.util.find_spec("dynamo") else None
    dynamo = os.environ.get("TESTBED_DYNAMO_PYTHON", here)
    trace, theirs = {"trace": data / AZURE}, []
    write_for_dynamo(data / AZURE, tmp_path / "azure.jsonl")
    for _ in range(3 if dynamo else 0):
        seconds, tokens = python(DYNAMO, tmp_path / "azure.jsonl", executable=dynamo)
        assert tokens == 4_088_665
        theirs.append(seconds)
    for name, overrides in {"lengths": LENGTHS, "synthetic": {}}.items():
        warm_up("cpu", overrides)
        case = {"model": name, "vocab": 256}
        ours, summary = timed_run("azure", "chat", "cpu", overrides, trace, rounds=3, **case)
        assert summary["output_tokens"] == 4_088_665
        if dynamo:
            peer = record("simulator.azure", "dynamo", theirs, "s", clock="cpu", **case)
            record("simulator.azure", "cpu over dynamo", peer / ours, "x", **case)


FEATURES = {
    "stops_penalty_logprobs": {
        "model.end_token": 7,
        "sampling.min_tokens": 4,
        "sampling.repetition_penalty": 1.1,
        "sampling.logprobs": "raw",
    },
    "steps_in_flight": {"scheduler.steps_in_flight": 2},
    "speculation": {"speculative": {"draft_tokens": 3, "acceptance": 0.7}},
    "ngram": {"speculative": {"draft_tokens": 3, "method": "ngram"}},
    "windows": {"model.kv_groups": ["full", {"window": 128}]},
    "tiers": {"pool.tiers": [{"name": "host", "num_blocks": 100_000}]},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_beside_the_plain_azure_hour(timed_run, record, data, backend, feature):
    """The ratio is of the times for an output token, since an end token makes outputs shorter."""
    if not backend.real or (backend != "cpu" and feature == "ngram"):
        pytest.skip("needs a GPU" if not backend.real else "single steps take minutes there")
    trace, per_token = {"trace": data / AZURE}, {}
    for name, overrides in {"plain": {}, feature: FEATURES[feature]}.items():
        warm_up(backend, overrides)
        seconds, summary = timed_run(
            "feature", "chat", backend, overrides, trace, feature=feature, run=name
        )
        per_token[name] = seconds / summary["output_tokens"]
    ratio = per_token["plain"] / per_token[feature]
    record("simulator.feature", f"{backend} over its plain run", ratio, "x", feature=feature)


@pytest.mark.gpu
def test_the_azure_hour_on_a_gpu(timed_run, data, gpu_backend):
    warm_up(gpu_backend)
    case, trace = {"model": "synthetic", "vocab": 256}, {"trace": data / AZURE}
    summary = timed_run("azure", "chat", gpu_backend, None, trace, **case).result
    assert summary["digest"] == cpu_digest("chat", data / AZURE)


@pytest.mark.gpu
def test_the_azure_hour_with_a_real_vocabulary(timed_run, data):
    large, trace = {"model.vocab_size": 128_256}, {"trace": data / AZURE}
    warm_up("cupy", large)
    case = {"model": "synthetic", "vocab": 128_256}
    summary = timed_run("azure", "chat", "cupy", large, trace, rounds=3, **case).result
    assert (summary["output_tokens"], summary["leaked_blocks"]) == (4_088_665, 0)


def test_beams_under_pressure(timed_run, backend):
    if not backend.real:
        pytest.skip("needs a GPU")
    summary_of("beam-search", backend)
    summary = timed_run("beams", "beam-pressure", backend, requests=10_000).result
    assert summary["requests"] == 10_000 and not summary["unmet"]
    if backend != "cpu":
        assert summary["digest"] == cpu_digest("beam-pressure")


def test_ten_times_the_trace(timed_run, data, tmp_path):
    hour = pd.read_csv(data / AZURE, parse_dates=["TIMESTAMP"])
    warm_up("cpu", LENGTHS)
    for times in (1, 10):
        later = (hour["TIMESTAMP"] + pd.Timedelta(hours=n) for n in range(times))
        path, requests = tmp_path / f"{times}.csv", times * len(hour)
        pd.concat(hour.assign(TIMESTAMP=stamps) for stamps in later).to_csv(path, index=False)
        options = {"trace": path, "out": tmp_path / "run"}
        summary = timed_run("scaling", "chat", "cpu", LENGTHS, options, requests=requests).result
        assert summary["requests"] == requests


@pytest.mark.parametrize("waiting", [1_000, 10_000, 100_000])
def test_a_long_queue(timed_run, waiting):
    stream = {"rate": 1e9, "count": waiting, "prompt_len": 200, "max_tokens": {"max": 200}}
    warm_up("cpu", LENGTHS)
    scenario = LENGTHS | {"workload": {"streams": [stream]}}
    summary = timed_run("queue", scenario, unit="us", per=waiting, waiting=waiting).result
    assert summary["requests"] == waiting


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("load", "rate"), [("steady", 40), ("all_at_once", 1e9)])
def test_a_million_requests(record, tmp_path, load, rate):
    stream = {"rate": rate, "count": 10**6, "prompt_len": 200, "max_tokens": {"max": 100}}
    scenario = json.dumps(LENGTHS | {"workload": {"streams": [stream]}})
    requests, seconds, peak_gb = python(MEASURED_RUN, scenario, tmp_path / "run")
    assert requests == 10**6
    record("simulator.million", "cpu", seconds, "s", clock="cpu", load=load)
    record("simulator.million", "cpu", peak_gb, "GB", load=load)


def test_mooncake_in_small_blocks(timed_run, data):
    warm_up("cpu", LENGTHS)
    trace = {"trace": data / "traces/mooncake_conversation.jsonl"}
    summary = timed_run("mooncake", "chat", "cpu", LENGTHS, trace, block_size=16).result
    assert summary["outcomes"]["length"] == 12_031


@pytest.mark.parametrize("rows", [8, 256])
def test_dispatch(timed_run, backend, rows):
    """The time of a whole step, with a stop string to look for in every row."""
    if not backend.real:
        pytest.skip("needs a GPU")
    stream = {"rate": 1e9, "count": rows, "prompt_len": 4, "max_tokens": 60, "stop": ["THE END"]}
    scenario = {"workload": {"streams": [stream]}}
    serial = summary_of(scenario, backend)
    timing = {"unit": "us", "per": serial["steps"], "rounds": 5}
    for workers in (0, 2, 8):
        overrides, case = {"dispatch.workers": workers}, {"rows": rows, "workers": workers}
        summary = timed_run("dispatch", scenario, backend, overrides, **timing, **case).result
        assert summary["digest"] == serial["digest"]

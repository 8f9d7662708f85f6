"""The first release's names, flags and sweeps. Its runs are in `tests/results` and `tests/pins`."""

import re
from pathlib import Path

import pytest

import testbed
from testbed.scenario.presets import model_shape
from tests.support.runs import column, request, simulate

FLAGS = {
    "run": "allow-plugins backend json out set trace",
    "compare": "json tolerance",
    "report": "between-ms out perfetto",
    "sweep": "allow-plugins backend between json limit out scheduler search seeds set trace vary "
    "workers",
    "fuzz": "allow-plugins backend compare fault first-seed json out scheduler seeds set workers",
    "faults": "json",
    "schema": "markdown",
    "check pool": "examples misuse no-misuse seed steps strict",
    "check sampler": "draws only seed strict",
    "bench sampler": "device dtype filter logits no-peers out peers rows shape vocab",
}


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(cli, command):
    text = re.sub(r"\x1b\[[\d;]*m", "", cli(*command.split(), "--help")[1])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--([\w-]+)", text))


def test_a_stored_search_is_reported(tmp_path):
    stored = Path(__file__).parent / "results/stored_sweep"
    testbed.report(stored, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Smallest pool" in page and ">144<" in page


def test_moved_modules_give_the_objects_of_their_new_homes():
    from testbed.sampling.peers import find_sampler
    from testbed.scenario.traces import read_trace

    assert find_sampler.__module__ == "testbed.adapters.samplers"
    assert read_trace.__module__ == "testbed.traces.formats"


def test_a_scenario_may_name_a_plug_in_by_its_old_path():
    scheduler = {"max_num_seqs": 1, "policy": "testbed.engine.policies:ShortestJobFirst"}
    run = simulate(request("long", 4, 3), request("short", 4, 1), scheduler=scheduler)
    assert column(run, "finish_ms") == {"short": 10, "long": 40}


def test_a_presets_shape():
    shape = model_shape("llama-3.1-8b")
    assert (shape.kv_heads, shape.kv_bytes_per_token) == (8, 131_072)
    assert shape.layer_weights(1) == 6_979_321_856

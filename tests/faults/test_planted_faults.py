"""Each fault is caught by the fuzzer, and its saved scenario shows it."""

import json
import re
from pathlib import Path

import pytest

import testbed
from testbed.cli import main
from testbed.core.errors import InputError, InvariantError
from testbed.faults.catalogue import FAULTS
from testbed.scenario.read import Draft
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.trial import try_scenario
from tests.support.runs import request, simulate

SHRUNK = Path(__file__).parents[2] / "reports" / "faults"
every_fault = pytest.mark.parametrize("name", FAULTS)


def test_the_list_has_sources_invariants_and_doubts(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["faults", "--json"])
    listed = json.loads(capsys.readouterr().out)
    assert len(listed) == 32
    assert {each["name"] for each in listed} == {path.stem for path in SHRUNK.glob("*.yaml")}
    assert all(each["source"] and each["invariant"] for each in listed)
    doubtful = {each["name"] for each in listed if each["doubtful"]}
    assert doubtful == {"beam_prune_leak", "cache_hold_miscount", "cdf_crossing_skipped"}
    with pytest.raises(SystemExit, match="0"):
        main(["faults"])
    text = capsys.readouterr().out
    assert "beam_prune_leak ?" in text
    assert "modelled on a review finding" in text
    assert "Not planted" in text


@every_fault
def test_the_shrunk_scenario_breaks_its_invariant_and_tells_the_story(name):
    with pytest.raises(InvariantError) as caught:
        testbed.run(SHRUNK / f"{name}.yaml", "cpu")
    error, scenario = caught.value, Draft.of(SHRUNK / f"{name}.yaml").data
    assert error.invariant == FAULTS[name].invariant
    names = [each["id"] for each in scenario["workload"]["requests"]]
    assert error.request in [*names, None]
    assert any((error.request or names[0]) in line.split() for line in error.story)
    assert scenario["faults"] == [name]
    assert len(scenario["workload"]["requests"]) <= 3


@every_fault
def test_the_shrunk_scenario_is_sound_without_its_fault(name):
    summary = testbed.run(SHRUNK / f"{name}.yaml", "cpu", {"faults": []}).summary
    assert (summary["leaked_blocks"], summary["open_requests"]) == (0, 0)


@pytest.mark.parametrize("name", ["beam_prune_leak", "greedy_hides_nan", "graph_stale_padding"])
def test_a_fault_breaks_the_same_invariant_on_a_gpu(name, gpu_backend):
    if not gpu_backend.real and gpu_backend != "cupy":
        pytest.skip("too slow in Numba's simulator")
    with pytest.raises(InvariantError) as caught:
        testbed.run(SHRUNK / f"{name}.yaml", gpu_backend)
    assert caught.value.invariant == FAULTS[name].invariant


@every_fault
def test_the_fuzzer_catches_it_within_500_seeds(name):
    base = Base().with_faults([name])
    saved = int(re.search(r"at seed (\d+)", (SHRUNK / f"{name}.yaml").read_text())[1])
    seeds = sorted(range(500), key=lambda seed: seed != saved)  # that one first, to save time
    broken = (try_scenario(generate(seed, base), ("cpu",)).invariant for seed in seeds)
    assert FAULTS[name].invariant in broken


def test_scenarios_do_not_depend_on_the_fault():
    for seed, name in enumerate(FAULTS):
        plain = generate(seed, Base())
        assert generate(seed, Base().with_faults([name])) == plain | {"faults": [name]}


@pytest.mark.parametrize("name", ["beam_prune_leak", "stale_cleanup", "params_overwritten"])
def test_faults_in_one_part_combine(name):
    others = ["cache_hold_miscount", "teardown_raises", "greedy_hides_nan"]
    with pytest.raises(InvariantError) as caught:
        testbed.run(SHRUNK / f"{name}.yaml", "cpu", {"faults": [*others, name, name]})
    assert caught.value.invariant == FAULTS[name].invariant


def test_counters_overlap_only_when_a_draw_outruns_its_reservation():
    rejecting = request("a", 4, 60, sampling={"algorithm": "rejection", "top_k": 1})
    sound = simulate(rejecting).summary["token_digest"]
    assert simulate(rejecting, faults=["philox_overlap=32"]).summary["token_digest"] == sound
    with pytest.raises(InvariantError, match="counters_are_disjoint"):
        simulate(rejecting, faults=["philox_overlap=1"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cow_skiped", "did you mean 'cow_skipped'"),
        ("cow_skipped=2", "has no setting"),
        ("philox_overlap=0", "whole number from 1"),
        ("philox_overlap=x", "whole number from 1"),
    ],
)
def test_a_wrong_name_or_setting_is_bad_input(name, message):
    with pytest.raises(InputError, match=message):
        simulate(request("a"), faults=[name])

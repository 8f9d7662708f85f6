"""The fuzzer passes the unchanged vLLM, catches faults in a copy of it, and agrees with ours."""

import runpy
import subprocess
import sys
from pathlib import Path

import testbed.testing

REPORTS = Path(__file__).parents[3] / "reports"


def test_a_campaign_has_listed_findings_only():
    reached = testbed.testing.fuzz(engine="vllm", seeds=500)
    assert [state for state, seeds in reached.items() if not seeds and "mamba" in state] == []
    assert min(reached["tier_hit"], reached["deferred_free"], reached["stale_output"]) > 0


def test_every_planted_fault_still_fits_its_file():
    script = runpy.run_path(str(REPORTS / "plant_faults.py"))
    for fault in script["faults_of"]("vllm").values():
        source = (script["package_of"]("vllm") / fault["file"]).read_text("utf-8")
        compile(script["with_fault"](source, fault), fault["file"], "exec")


def test_a_fault_in_a_copy_is_caught():
    command = [sys.executable, REPORTS / "plant_faults.py", "vllm", "free_does_nothing"]
    table = subprocess.check_output([*command, "--seeds", "20"], text=True)
    assert "`free_does_nothing`" in table
    assert "missed" not in table


def test_the_built_in_engine_differs_only_as_the_manual_says():
    script = runpy.run_path(str(REPORTS / "vllm/compare_steps.py"))
    habits = set()
    for data in map(script["generate"], [*range(130), 243, 461, 602, 1624]):
        verdict, needed = script["compare"](data)
        assert verdict not in ("unexplained", "apart")
        assert verdict == "equal" or script["features"](data) != "none"
        habits.update(needed)
    assert habits == script["HABITS"].keys()

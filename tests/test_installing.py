"""What pyproject.toml asks of the machine and of its other packages."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
GROUPS = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
REQUIRED = {each.name: each for group in GROUPS for each in map(Requirement, group)}


def test_a_mac_is_asked_for_no_cuda_package():
    markers = [each.marker for name, each in REQUIRED.items() if "cuda" in name]
    assert {marker.evaluate({"sys_platform": "darwin"}) for marker in markers} == {False}
    assert {marker.evaluate({"sys_platform": "linux"}) for marker in markers} == {True}


def test_numba_is_bounded_above_and_may_be_the_one_that_vllm_pins():
    assert list(REQUIRED["numba"].specifier.filter(["0.65.0", "1.0"])) == ["0.65.0"]

"""What a user sees who has no vLLM, or one that we do not know."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("package", "complaint"),
    [
        ("raise ModuleNotFoundError('No module named vllm')", "the vllm engine needs vLLM"),
        ("__version__ = '0.6.0'", "Python imports vLLM 0.6.0: pip install"),
        ("__version__ = '0.40.1.dev3'", "0.40.1.dev3, which fails to load here"),
    ],
    ids=["missing", "another release", "a branch with other internals"],
)
def test_it_is_bad_input(package, complaint, tmp_path):
    (tmp_path / "vllm.py").write_text(package)
    result = subprocess.run(
        [sys.executable, "-m", "testbed", "run", "chat", "--engine", "vllm", "--backend", "cpu"],
        cwd=tmp_path,  # which `-m` searches first
        env={"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert complaint in " ".join(result.stderr.split())

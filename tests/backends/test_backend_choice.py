import os
import subprocess
import sys

import pytest

import testbed
from kernels_numba import caching
from testbed import backends


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_unknown_back_end_lists_the_known_ones():
    with pytest.raises(testbed.InputError, match="cpu, numba-cuda, cupy or auto"):
        backends.resolve("cuda")


@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_a_missing_package_says_what_to_install(name, monkeypatch):
    monkeypatch.setattr(backends, "OPEN_GPUS", {})
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda package: None)
    with pytest.raises(testbed.BackendError, match=rf"pip install '\.\[{name}\]'"):
        backends.resolve(name)


def test_without_a_gpu_auto_is_the_cpu_and_cupy_is_refused():
    pytest.importorskip("cupy")
    script = (
        "from testbed import BackendError, backends\n"
        "print(backends.resolve('auto'))\n"
        "try: backends.resolve('cupy')\n"
        "except BackendError as error: print(error)"
    )
    chosen, refusal = python(script, CUDA_VISIBLE_DEVICES="").splitlines()
    assert chosen == "cpu"
    assert "needs an NVIDIA GPU" in refusal


def test_a_cpu_run_imports_no_gpu_library():
    script = (
        "import sys, testbed\n"
        "testbed.run({'workload': {'requests': [{'id': 'a', 'prompt_len': 9, 'max_tokens': 3}]}})\n"
        "print([name for name in ('cupy', 'numba.cuda', 'torch') if name in sys.modules])"
    )
    assert python(script, CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0") == "[]"


def test_a_cache_key_follows_an_edit_to_an_imported_kernel(tmp_path, monkeypatch):
    (tmp_path / "outer.py").write_text("from kernels_numba.middle import f\n")
    (tmp_path / "middle.py").write_text("from kernels_numba import (\n    inner,\n)\n")
    monkeypatch.setattr(caching, "_ROOT", tmp_path)
    keys = set()
    for text in "x = 1", "x = 2":
        (tmp_path / "inner.py").write_text(text)
        keys.add(caching.source_digest.__wrapped__(tmp_path / "outer.py"))
    assert len(keys) == 2

"""A cache that is missing, read-only or damaged costs time and nothing else."""

import importlib.util
import os
import shutil
import sys

import numba
import pytest

import kernels_cupy
from kernels_numba.gpu import compiler

KERNEL = "from kernels_numba.cpu.jit import jit\n@jit\ndef double(x):\n    return 2 * x\n"
DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:200] + bytes(len(data[200:900])) + data[900:],
}


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Imports a kernel as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "kernel.py").write_text(KERNEL)

    def load():
        spec = importlib.util.spec_from_file_location("kernel", tmp_path / "kernel.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, "kernel", module)
        return module.double

    return load


@pytest.fixture
def nowhere(tmp_path):
    """No folder can be made here, even by root."""
    (tmp_path / "file").touch()
    return str(tmp_path / "file" / "home")


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_compiled_and_cached_again(fresh_kernel, tmp_path, files, damage):
    fresh_kernel()(1)
    (path,) = tmp_path.rglob(files)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for hits in 0, 1:
        kernel = fresh_kernel()
        assert (kernel(2), len(kernel.stats.cache_hits)) == (4, hits)


def test_kernels_run_where_nothing_can_be_written(fresh_kernel, tmp_path, nowhere, monkeypatch):
    early = fresh_kernel()
    shutil.rmtree(tmp_path / "__pycache__")
    (tmp_path / "__pycache__").touch()
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, nowhere)
    assert (early(2), fresh_kernel()(3)) == (4, 6)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_unwritable_cubin_is_compiled_again(tmp_path, nowhere, monkeypatch, damage):
    pytest.importorskip("numba_cuda")
    compiled, arguments = ("entry", os.urandom(2000)), ("pool", "any", {}, (9, 0))
    monkeypatch.setattr(compiler, "compile_cubin", lambda *_: compiled)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.cached_cubin(*arguments)
    (path,) = tmp_path.rglob("*.cubin")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert compiler.cached_cubin(*arguments) == compiled
    monkeypatch.setenv("XDG_CACHE_HOME", nowhere)
    assert compiler.cached_cubin(*arguments) == compiled


def test_cupy_keeps_its_kernels_in_memory_where_it_cannot_write(nowhere, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", nowhere)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    kernels_cupy.ensure_cache()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
    assert os.path.isdir(os.environ["CUPY_CACHE_DIR"])

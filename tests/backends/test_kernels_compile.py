"""Both GPU back ends compile to machine code, which needs no GPU."""

import functools
import os
import re
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

import kernels_cupy
from tests.support.emulator import KERNEL

ROOT = Path(kernels_cupy.__file__).parent
KERNELS = [
    (".".join(path.relative_to(ROOT).with_suffix("").parts), name)
    for path in sorted(ROOT.rglob("*.cu"))
    for name in KERNEL.findall(path.read_text())
]
MODULES = sorted({module for module, _ in KERNELS})
USUAL = {"DTYPE": 2, "FROM_PROBS": 0, "EDITED": 0, "ALIGNED": 1, "LARGE": 0}
USUAL |= {"THREADS": 512, "RESIDENT": 1}
UNUSUAL = USUAL | {"DTYPE": 1, "EDITED": 1, "ALIGNED": 0, "LARGE": 1, "RESIDENT": 2}
# With read-only loads, NVRTC 13.5 moved seeds and positions above the wait in these two.
ONCE_RACY = [USUAL | {"DTYPE": 1}, USUAL | {"DTYPE": 0, "ALIGNED": 0}]
EARLY_LOAD = """
extern "C" __global__ void racy(const int* in, int* out) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  *out = __ldg(in);
}
"""
LATE_LOAD = """
extern "C" __global__ void racy(int* out) {
  __shared__ int mine[32];
  int theirs = ((int*)__cluster_map_shared_rank(mine, threadIdx.x % 2))[threadIdx.x];
  __syncthreads();
  __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
  *out = theirs;
}
"""
# Numba asks the current GPU what to compile device functions for, and there may be none.
COMPILE_WITH_NUMBA = """
import sys, types, unittest.mock
from kernels_numba.gpu import runtime
from kernels_numba.gpu.compiler import cached_cubin

hopper = types.SimpleNamespace(compute_capability=(9, 0))
with unittest.mock.patch("numba.cuda.dispatcher.get_current_device", return_value=hopper):
    for module, name, constants in {kernels}:
        with open(f"{{sys.argv[1]}}/{{module}}.{{name}}", "wb") as file:
            file.write(cached_cubin(module, name, constants, (9, 0))[1])
"""


def constants_of(module, constants=USUAL):
    return constants if module.startswith("sampler.") else {}


def compiled(source, arch):
    core = pytest.importorskip("cuda.core")
    options = core.ProgramOptions(arch=arch, std="c++17", fma=False, ftz=True)
    return bytes(core.Program(source, "c++", options).compile("cubin").code)


@functools.cache
def nvdisasm():
    try:
        return next(x.locate() for x in files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    except ModuleNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm")


def machine_code(cubin):
    """The instructions of each kernel."""
    command = [nvdisasm(), "--print-code", "--no-dataflow", cubin]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return code.split("\n.text.")[1:]


def early_loads(kernels):
    """The loads that are not sure to come after the wait, in the kernels that have one."""
    found = []
    for kernel in kernels:
        before, waits, after = kernel.partition("ACQBULK")
        if waits:
            found += re.findall(r"\b(?:LDG?|ATOMG?|REDG?)\.E\S*", before)
            found += re.findall(r"\bLDG\S*CONSTANT", after)  # the next compiler may move it
    return found


def late_loads(kernels):
    """The loads, perhaps from another block, that are still unused when that block is released."""
    found = []
    for kernel in kernels:
        for load in re.finditer(r"\bLD\.E(?:\.(64|128))?\S* R(\d+),.*", kernel):
            first, count = int(load[2]), int(load[1] or 32) // 32
            registers = "|".join(f"R{first + i}" for i in range(count))
            following = re.compile(rf"\b(?:{registers}|UCGABAR_ARV)\b").search(kernel, load.end())
            if following and following[0] == "UCGABAR_ARV":
                found.append(load[0])
    return found


@pytest.mark.parametrize(
    ("source", "hazards"),
    [(EARLY_LOAD, early_loads), (LATE_LOAD, late_loads)],
    ids=["early", "late"],
)
def test_a_racy_load_would_be_noticed(source, hazards, tmp_path):
    (tmp_path / "cubin").write_bytes(compiled(source, "sm_90"))
    assert hazards(machine_code(tmp_path / "cubin"))


@pytest.mark.parametrize(
    ("module", "constants"),
    [(module, constants_of(module)) for module in MODULES]
    + [("sampler.sample", constants) for constants in ONCE_RACY],
)
def test_cuda_source_compiles_without_racy_loads(module, constants, tmp_path):
    cubin = compiled(kernels_cupy.source(module, constants), "sm_90")
    for name in (name for owner, name in KERNELS if owner == module):
        assert f".text.{name}".encode() in cubin
    (tmp_path / "cubin").write_bytes(cubin)
    code = machine_code(tmp_path / "cubin")
    assert not early_loads(code) and not late_loads(code)


@pytest.mark.parametrize("module", MODULES)
def test_cuda_source_compiles_for_an_older_gpu(module):
    source = kernels_cupy.source(module, constants_of(module, UNUSUAL))
    assert not re.search(r"__ldg\(|ld\.global\.nc|__restrict__ ", source)
    assert compiled(source, "sm_75").startswith(b"\x7fELF")


def test_numba_has_the_same_kernels_without_racy_loads(tmp_path):
    pytest.importorskip("numba_cuda")
    kernels = [(module, name, constants_of(module)) for module, name in KERNELS]
    # This process may be under the simulator, which compiles nothing.
    done = subprocess.run(
        [sys.executable, "-c", COMPILE_WITH_NUMBA.format(kernels=kernels), tmp_path],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0"},
        cwd=ROOT.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for module, name in KERNELS:
        code = machine_code(tmp_path / f"{module}.{name}")
        assert not early_loads(code) and not late_loads(code), name

"""Both GPU back ends compile to machine code, which needs no GPU."""

import os
import subprocess
import sys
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


def constants_of(module, constants=USUAL):
    return constants if module.startswith("sampler.") else {}


@pytest.mark.parametrize(("arch", "constants"), [("sm_90", USUAL), ("sm_75", UNUSUAL)])
@pytest.mark.parametrize("module", MODULES)
def test_cuda_source_compiles(module, arch, constants):
    core = pytest.importorskip("cuda.core")
    source = kernels_cupy.source(module, constants_of(module, constants))
    options = core.ProgramOptions(arch=arch, std="c++17", fma=False)
    cubin = bytes(core.Program(source, "c++", options).compile("cubin").code)
    for name in (name for owner, name in KERNELS if owner == module):
        assert f".text.{name}".encode() in cubin


def test_numba_has_the_same_kernels_and_they_compile():
    pytest.importorskip("numba_cuda")
    # This process may be under the simulator, which compiles nothing.
    script = (
        "from kernels_numba.gpu.compiler import cached_cubin\n"
        f"for kernel in {[(module, name, constants_of(module)) for module, name in KERNELS]}:\n"
        "    print(cached_cubin(*kernel, (9, 0))[1][1:4].decode())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0"},
        cwd=ROOT.parent,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["ELF"] * len(KERNELS), done.stderr

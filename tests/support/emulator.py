"""Run the .cu files on the CPU, so that the `cupy` back end is tested where there is no GPU."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import kernels_cupy
from testbed import backends
from testbed.backends.simulated_gpu import HostGpu, HostKernel

CACHE = Path(tempfile.gettempdir()) / f"decode-testbed-emulator-{os.getuid()}"
FLAGS = ["-std=c++17", "-Og", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned vector access is a fault on a GPU.
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-w", "-shared", "-fPIC"]
FLAGS += ["-fno-gnu-unique", "-fvisibility-inlines-hidden", "-Wl,-Bsymbolic"]
KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\s*\(")
DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+?) (\w+)\[\];")
SHARED_ARRAY = re.compile(r"__shared__ (\w+) (\w+)(\[\w+\]);")
ONE_FOR_EACH_BLOCK = r"static \1 all_\2[16]\3; auto& \2 = all_\2[emulator::me->rank];"
FAILURES = {
    1: "its arguments are not the 64-bit words that it was given",
    2: "its threads deadlocked at a barrier or a warp operation",
    3: "it wrote past its dynamic shared memory",
    4: "it misused the cluster's barrier, or reached for a block that had left",
}
one_launch_at_a_time = threading.Lock()


@functools.cache
def library(source):
    source = DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)emulator::dynamic_shared();", source)
    source = SHARED_ARRAY.sub(ONE_FOR_EACH_BLOCK, source)
    source = Path(__file__).with_suffix(".h").read_text() + source
    for name in KERNEL.findall(source):
        source += (
            f'\nextern "C" int launch_{name}(const long long* shape, const char* words, int count)'
            f" {{ return emulator::launch({name}, shape, words, count); }}"
        )
    path = CACHE / f"{hashlib.sha256((source + str(FLAGS)).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        path.with_suffix(".cpp").write_text(source)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, path.with_suffix(".cpp"), "-o", partial], check=True)
        partial.replace(path)
    return ctypes.CDLL(str(path))


class EmulatedGpu(HostGpu):
    name = "cupy"
    multiprocessors = 8
    max_block = 128
    max_cluster = 4

    def _compile(self, module, name, constants):
        function = getattr(library(kernels_cupy.source(module, constants)), f"launch_{name}")

        def launch(grid, block, shared, cluster, words):
            shape = (ctypes.c_longlong * 4)(grid, block, shared, cluster)
            with one_launch_at_a_time:
                status = function(shape, (ctypes.c_longlong * len(words))(*words), len(words))
            if status:
                raise RuntimeError(f"{module}.{name}: {FAILURES[status]}")

        return HostKernel(self, launch)


def install():
    """Make the `cupy` back end of this process the emulator."""
    backends.OPEN_GPUS.setdefault(("cupy", 0), EmulatedGpu())

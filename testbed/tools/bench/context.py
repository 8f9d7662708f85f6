"""Where and when a benchmark ran."""

import contextlib
import datetime
import functools
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from testbed.core.host import processor_name, usable_cores
from testbed.results.benchmark_json import machine_id

_LIBRARIES = (
    *("numpy", "numba", "numba_cuda", "cupy"),
    *("torch", "transformers", "flashinfer", "vllm", "dynamo"),
)
_package_owners = functools.cache(metadata.packages_distributions)


def context() -> dict[str, str]:
    return {
        "machine": machine_id(platform.node(), _boot_id()),
        "cpu": f"{processor_name()}, {usable_cores()} cores",
        "gpu": _gpu_name(),
        "software": _software(),
        "date": datetime.date.today().isoformat(),
    }


def _boot_id() -> str:
    """Virtual machines made from one image often have one host name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


@functools.cache
def _gpu_name() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return listed.stdout.partition("\n")[0]


def _software() -> str:
    """The versions of the libraries that have been used."""
    owners = _package_owners()
    used = [
        owners[module][0] for module in _LIBRARIES if module in sys.modules and module in owners
    ]
    versions = [f"{name} {_version(name)}" for name in used]
    return ", ".join([f"Python {platform.python_version()}", *versions])


_version = functools.cache(metadata.version)

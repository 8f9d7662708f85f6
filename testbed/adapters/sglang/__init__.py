"""Runs SGLang's own scheduler and event loop, with our model, sampler and clock as its GPU.

Importing this package does not import SGLang.
"""

import importlib
import logging
import os
import warnings
from functools import cache

from testbed.core.errors import InputError
from testbed.core.scheduler import Scheduler
from testbed.sim.kinds import EngineKind, Replica

KNOWN_RELEASE = "1.0"
FEATURES = frozenset(
    {"engine_args", "steps_in_flight", "max_model_len", "priority", "eviction"}
    | {"speculative", "tiers", "windows", "reset_cache", "nan_logits"}
)
_INSTALL = (
    f"pip install 'sglang=={KNOWN_RELEASE}.*', or without a GPU run `make demo ENGINE=sglang` in "
    "a checkout of decode-testbed"
)


@cache
def version() -> str:
    """Import SGLang. A development build is tried whatever its number, since that is guessed."""
    logging.getLogger("sglang").setLevel(logging.CRITICAL)  # it warns of every retraction
    try:
        found = str(getattr(importlib.import_module("sglang"), "__version__", "without a version"))
    except ImportError as error:
        raise InputError(f"the sglang engine needs SGLang ({error}): {_INSTALL}") from error
    unknown = f"we know the internals of SGLang {KNOWN_RELEASE}, and Python imports SGLang {found}"
    if not found.startswith(f"{KNOWN_RELEASE}.") and "dev" not in found:
        raise InputError(f"{unknown}: {_INSTALL}")
    os.environ.setdefault("TRITON_INTERPRET", "1")  # a kernel writes the slots of drafts
    try:
        with warnings.catch_warnings(action="ignore"):  # of GPU kernels that are missing
            importlib.import_module(f"{__name__}.scheduler")
    except (ImportError, AttributeError) as error:
        raise InputError(f"{unknown}, which fails to load here ({error}): {_INSTALL}") from error
    if importlib.import_module("torch").cuda.is_available():
        raise InputError(
            "SGLang would give its GPU kernels the tables that we keep on the host: "
            "hide the GPU with CUDA_VISIBLE_DEVICES= and use the cpu back end"
        )
    return found


def _scheduler(replica: Replica) -> Scheduler:
    version()
    from testbed.adapters.sglang.scheduler import SglangScheduler

    return SglangScheduler(replica)


ENGINE = EngineKind(FEATURES, version, _scheduler)

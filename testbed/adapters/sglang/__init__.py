"""Runs SGLang's own scheduler and event loop, with our model, sampler and clock as its GPU.

Importing this package does not import SGLang.
"""

import logging
import os
import warnings
from functools import cache
from importlib import import_module

from testbed.adapters.engine_package import EnginePackage
from testbed.core.errors import InputError
from testbed.core.scheduler import Scheduler
from testbed.sim.kinds import EngineKind, Replica

FEATURES = frozenset(
    {"engine_args", "steps_in_flight", "max_model_len", "priority", "eviction"}
    | {"speculative", "tiers", "windows", "reset_cache", "nan_logits"}
)


@cache
def version() -> str:
    logging.getLogger("sglang").setLevel(logging.CRITICAL)  # it warns of every retraction
    os.environ.setdefault("TRITON_INTERPRET", "1")  # a kernel writes the slots of drafts
    with warnings.catch_warnings(action="ignore"):  # of GPU kernels that are missing
        found = EnginePackage("sglang", "SGLang", "1.0").load()
    if import_module("torch").cuda.is_available():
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

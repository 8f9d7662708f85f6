"""Runs vLLM's own engine core, with our model, sampler and clock in place of its GPU worker.

Importing this package does not import vLLM.
"""

import logging
import os
from functools import cache

from testbed.adapters.engine_package import EnginePackage
from testbed.core.scheduler import Scheduler
from testbed.sim.kinds import EngineKind, Replica

FEATURES = frozenset(
    {"engine_args", "steps_in_flight", "max_model_len", "priority", "tiers"}
    | {"speculative", "windows", "mamba", "prefill", "reset_cache", "nan_logits"}
)

# vLLM reads these as it is imported. It would report its usage, and log to standard output.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


@cache
def version() -> str:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    return EnginePackage("vllm", "vLLM", "0.35").load()


def _scheduler(replica: Replica) -> Scheduler:
    version()
    from testbed.adapters.vllm.scheduler import VllmScheduler

    return VllmScheduler(replica)


ENGINE = EngineKind(FEATURES, version, _scheduler)

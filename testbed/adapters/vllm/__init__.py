"""Runs vLLM's own engine core, with our model, sampler and clock in place of its GPU worker.

Importing this package does not import vLLM.
"""

import importlib
import logging
import os
from functools import cache

from testbed.core.errors import InputError
from testbed.core.scheduler import Scheduler
from testbed.sim.kinds import EngineKind, Replica

KNOWN_RELEASE = "0.35"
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
_INSTALL = (
    f"pip install 'vllm=={KNOWN_RELEASE}.*', or without a GPU run `make demo ENGINE=vllm` in a "
    "checkout of decode-testbed"
)


@cache
def version() -> str:
    """Import vLLM. A development build is tried whatever its number, since that is guessed."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    try:
        found = str(getattr(importlib.import_module("vllm"), "__version__", "without a version"))
    except ImportError as error:
        raise InputError(f"the vllm engine needs vLLM ({error}): {_INSTALL}") from error
    unknown = f"we know the internals of vLLM {KNOWN_RELEASE}, and Python imports vLLM {found}"
    if not found.startswith(f"{KNOWN_RELEASE}.") and "dev" not in found:
        raise InputError(f"{unknown}: {_INSTALL}")
    try:
        importlib.import_module(f"{__name__}.scheduler")
    except (ImportError, AttributeError) as error:
        raise InputError(f"{unknown}, which fails to load here ({error}): {_INSTALL}") from error
    return found


def _scheduler(replica: Replica) -> Scheduler:
    version()
    from testbed.adapters.vllm.scheduler import VllmScheduler

    return VllmScheduler(replica)


ENGINE = EngineKind(FEATURES, version, _scheduler)

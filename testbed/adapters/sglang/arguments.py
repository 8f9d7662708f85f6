"""SGLang's server arguments, resolved and checked as its launcher does it.

Resolving them takes as long as a few steps, and thousands of the fuzzer's scenarios differ only in
arguments that it leaves as they are. So it is done without those, and its result is kept.
"""

import json
from collections import ChainMap
from copy import copy
from functools import lru_cache
from typing import Any

from msgspec.structs import force_setattr
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.server_args import ServerArgs

_LEFT_AS_GIVEN = {
    *("context_length", "json_model_override_args", "random_seed", "page_size"),
    *("max_running_requests_cap", "max_queued_requests"),
    *("prefill_max_requests", "min_free_slots_delay", "prefill_decode_interval_min_bs"),
    *("schedule_policy", "schedule_conservativeness", "shortest_prefill_aging_factor"),
    *("enable_priority_scheduling", "schedule_low_priority_values_first", "retraction_policy"),
    *("disable_priority_preemption", "priority_scheduling_preemption_threshold"),
    "disable_overlap_schedule",  # it would turn overlap off for drafts on a CPU, and we are a GPU
}
# It leaves these too, but notes that they were given. Any value serves for that.
_NOTED = {"max_running_requests": 1, "hicache_ratio": 1.0}


def server_args(arguments: dict[str, Any]) -> ServerArgs:
    given = {name: arguments[name] for name in arguments.keys() & {*_LEFT_AS_GIVEN, *_NOTED}}
    rest = {name: _NOTED.get(name, arguments[name]) for name in arguments.keys() - _LEFT_AS_GIVEN}
    shared = _resolved(json.dumps(rest, sort_keys=True))
    resolved = copy(shared)  # of its fields alone
    vars(resolved).update(vars(shared), _resolved_overrides=[*shared._resolved_overrides])
    for name, value in given.items():
        force_setattr(resolved, name, value)
    declare_resolution(resolved, "testbed", **given)
    resolved.check_server_args()
    return resolved


@lru_cache(maxsize=4096)
def _resolved(arguments: str) -> ServerArgs:
    resolved = ServerArgs(**json.loads(arguments))
    resolved.resolve_once()
    resolved._model_config = None  # to be read again, with the context's length and the window
    # Each read of an argument searches these, so they become one.
    declared = [fields for _, fields in reversed(resolved._resolved_overrides)]
    resolved._resolved_overrides = [("resolution", dict(ChainMap(*declared)))]
    return resolved

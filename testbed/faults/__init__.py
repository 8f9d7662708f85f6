"""Planted faults: wrong versions of parts, which take the sound ones' place at assembly."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.faults.catalogue import FAULTS, Fault
from testbed.pool import create_pool


def find(spec: str) -> Fault:
    """The fault `NAME`, or `NAME=N` for one that has a setting."""
    name, equals, value = spec.partition("=")
    if name not in FAULTS:
        raise InputError(f"no fault is named {name!r}{nearest(name, FAULTS)} (`testbed faults`)")
    fault = FAULTS[name]
    if not equals:
        return fault
    if not hasattr(fault.wrong, "setting"):
        raise InputError(f"the fault {name} has no setting")
    if not (value.isdecimal() and len(value) < 10 and int(value)):
        raise InputError(f"the setting of {name} should be a whole number from 1, not {value!r}")
    return fault._replace(wrong=type(name, (fault.wrong,), {"setting": int(value)}))


def plant(parts: Mapping[str, Any], specs: Iterable[str]) -> Mapping[str, Any]:
    """A parts table with these faults. Several in one part become one class."""
    classes = defaultdict(list)
    for fault in {fault.name: fault for fault in map(find, specs)}.values():
        classes[fault.part].append(fault.wrong)
    wrong: dict[str, Any] = {part: type(part, tuple(bases), {}) for part, bases in classes.items()}
    if "pool" in wrong:
        wrong["pool"] = partial(_pool, wrong["pool"])
    return {**parts, **wrong}


def _pool(
    wrong: Any, num_blocks: int, block_size: int, backend: str, cache: bool, *_: Any, **__: Any
) -> Any:
    """A wrong pool brings its own keys and order of eviction, as any plug-in pool does."""
    return create_pool(num_blocks, block_size, backend, cache, custom=wrong)

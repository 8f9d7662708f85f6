"""Keeps importable those modules of the first release that users' code and scenarios may name."""

import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_HOMES = {
    "testbed.checks.vllm_pool": "testbed.adapters.vllm_pool",
    "testbed.engine": "testbed.scheduler",
    "testbed.engine.policies": "testbed.scheduler.policies",
    "testbed.sampling.peers": "testbed.adapters.samplers",
    "testbed.scenario.traces": "testbed.traces.formats",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _NEW_HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        home = vars(importlib.import_module(_NEW_HOMES[module.__name__]))
        vars(module).update({name: item for name, item in home.items() if name[0] != "_"})

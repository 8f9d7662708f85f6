"""What a campaign holds fixed: the user's components and settings, and any faults."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from testbed.checks.states import STATES
from testbed.core.errors import InputError
from testbed.core.fuzzing import FuzzProfile
from testbed.core.plugins import load_plugin
from testbed.sampling.outside import OutsideSampler
from testbed.scenario.fields import name_and_args
from testbed.scenario.overrides import Overrides, as_pairs
from testbed.scenario.read import Draft, Source
from testbed.tools.fuzz.profiles import profile_of

# A base's own traffic, timing and pool size would keep the fuzzer from every rare state.
_REPLACED = (
    *("workload", "events", "expect", "checks", "cost", "goodput", "seed", "description"),
    *("version", "pool.num_blocks", "pool.memory_gib", "pool.model"),
)
_NAME_TOKENS = ("sampling.logit_bias", "sampling.allowed_tokens", "model.end_token", "thinking.")
_POOL_NEEDS = {"speculative": "truncate", "model.kv_groups": "match_window"}
_STAND_IN = {"requests": [{"prompt_len": 1}]}
# What a user's sampler must take for a key of `sampling`, where that is more than the key.
_NEEDS = {
    "seed": (),
    "top_logprobs": ("top_logprobs", "logprobs"),
    "allowed_tokens": ("allowed_bitmask",),
    "algorithm": ("algorithm", "max_rounds"),
    "min_tokens": ("min_tokens", "end_tokens", "history", "history_len", "prompt_len"),
    **{
        name: (name, "history", "history_len", "prompt_len")
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")
    },
    "no_repeat_ngram_size": ("no_repeat_ngram_size", "history", "history_len", "prompt_len"),
}


@dataclass(frozen=True)
class Base:
    keys: dict[str, Any] = field(default_factory=dict)  # dotted
    sampler_takes: frozenset[str] | None = None  # of a user's sampler; "nan" if it flags such rows
    pool_lacks: frozenset[str] = frozenset()  # keys that need more of a user's pool than it has

    @classmethod
    def read(
        cls,
        source: Source | None,
        overrides: Overrides | None,
        allow_plugins: bool,
        engine: str | None = None,
    ) -> "Base":
        """A base needs no workload. What `overrides` sets is held, even a pool size."""
        overrides = ({"engine.kind": engine} if engine else {}) | dict(as_pairs(overrides))
        draft = Draft({}) if source is None else Draft.of(source)
        draft.data = {"workload": _STAND_IN} | draft.data
        draft.changed(overrides).validate(allow_plugins)
        draft.data = {"workload": _STAND_IN} | _without_replaced(draft.data)
        changed = draft.changed(overrides)
        for place in changed.overridden:
            if place[0] in ("workload", "events", "expect", "checks"):
                raise InputError(f"{place[0]} cannot be set: the fuzzer makes its own")
        scenario = changed.validate(allow_plugins)
        if scenario.model.kind == "hf":
            raise InputError("the fuzzer predicts tokens, which it cannot do for an hf model")
        written = scenario.model_dump(exclude_unset=True, exclude_none=True, exclude={"workload"})
        if "kind" not in changed.data.get("model", {}):
            written.get("model", {}).pop("kind", None)
        keys = {key: _plain(value) for key, value in _flatten(written)}
        if keys.get("engine.kind") == "builtin":
            del keys["engine.kind"]
        if any(key.startswith(_NAME_TOKENS) for key in keys):
            keys["model.vocab_size"] = scenario.model.vocab_size
        pool = load_plugin(name_and_args(scenario.pool.plugin)[0]) if scenario.pool.plugin else None
        pool_lacks = {
            key for key, method in _POOL_NEEDS.items() if pool and not hasattr(pool, method)
        }
        takes = _parameters(scenario.sampler) if scenario.sampler else None
        return cls(keys, takes, frozenset(pool_lacks))

    @property
    def engine(self) -> str:
        return str(self.keys.get("engine.kind", "builtin"))

    @property
    def profile(self) -> FuzzProfile:
        return profile_of(self.engine)

    def allows(self, key: str, value: Any = None) -> bool:
        """Whether the engine takes this key, with this value if one is given."""
        return f"{key}={str(value).lower()}" not in self._lacks and _takes(self._lacks, key)

    @cached_property
    def _lacks(self) -> frozenset[str]:
        return self.profile.lacks | self.pool_lacks

    def rare_states(self) -> dict[str, str]:
        """Those that the engine can reach, with their meanings."""
        common = {name: meaning for name, (key, meaning) in STATES.items() if self.allows(key)}
        return {**self.profile.counters, **common}

    def with_faults(self, names: list[str]) -> "Base":
        faults = [*self.keys.get("faults", []), *names]
        return replace(self, keys=self.keys | {"faults": faults}) if faults else self

    def components(self) -> list[str]:
        """The keys that name a user's code."""
        return [key for key, value in self.keys.items() if isinstance(value, str) and ":" in value]

    def fixes(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.keys)

    def samples(self, key: str) -> bool:
        """Whether a request may use this key of `sampling`."""
        if f"sampling.{key}" in self.keys or not self.allows(f"request.sampling.{key}"):
            return False
        return self.sampler_takes is None or self.sampler_takes.issuperset(_NEEDS.get(key, [key]))


@cache
def _takes(lacks: frozenset[str], key: str) -> bool:
    """Neither the key nor a section that it is in is lacking."""
    return not key or (key not in lacks and _takes(lacks, key.rpartition(".")[0]))


def _without_replaced(data: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in data.items() if key not in _REPLACED and value is not None}
    if "pool" in kept:
        kept["pool"] = {k: v for k, v in kept["pool"].items() if f"pool.{k}" not in _REPLACED}
    if kept.get("model", {}).get("kind") == "hf":
        del kept["model"]
    return kept


def _flatten(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and key not in ("cost", "logit_bias"):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _plain(value: Any) -> Any:
    return "".join(value) if isinstance(value, str) else value


def _parameters(name: str) -> frozenset[str]:
    declared = OutsideSampler(load_plugin(name), name).declared
    return declared.parameters | ({"nan"} if declared.bad_rows in (None, "flagged") else set())

"""What an engine tells the fuzzer. Each adapter has one `PROFILE`, in its module `fuzzing`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from testbed.core.errors import InvariantError

ScenarioData = dict[str, Any]  # as in a YAML file


def prompt_len(request: ScenarioData) -> int:
    return int(request.get("prompt_len") or len(request["prompt"]))


@dataclass(frozen=True)
class KnownFinding:
    """A bug of an engine that we have reported, and that a campaign counts and passes over."""

    name: str
    versions: Sequence[str]
    invariants: Sequence[str]  # those that it can break
    # Whether this failure is that bug. It looks for the cause, in the error's `facts` and
    # `events`: a test of the scenario's keys alone would hide other bugs.
    explains: Callable[[InvariantError, ScenarioData], bool]


@dataclass(frozen=True)
class FuzzProfile:
    version: str = ""  # of the engine that Python imports
    # What the generator must leave out: a section or a dotted key (`replicas`, `pool.hash_bits`),
    # one value (`scheduler.policy=sjf`), a request's key (`request.beam_width`,
    # `request.sampling.algorithm`) or an event (`event.kill_replica`).
    lacks: frozenset[str] = frozenset()
    # Changes a generated scenario in place: adds `engine.args`, and mends what the engine would
    # refuse. Keys that the user holds fixed are put back afterwards.
    adapt: Callable[[ScenarioData, Random], None] = lambda scenario, rng: None
    # The rare states that it can reach, besides those that the checkers count for any engine.
    counters: Mapping[str, str] = field(default_factory=dict)
    known: Sequence[KnownFinding] = ()

"""What observers are told. Events hold handles and values, and no part of the system.

A plan's arrays and tables are good only during the call, so an observer copies what it keeps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from testbed.core.outputs import EngineOutputs, Handoff, Transfer
from testbed.core.records import ChunkRecord, SequenceRecord
from testbed.core.request import EngineRequest, Request
from testbed.core.step import ModelOutput, StepPlan

# From the client and the front end.


class Submitted(NamedTuple):
    """One call to the front end, before it sees the requests."""

    requests: Sequence[Request]


class ClientEvent(NamedTuple):
    """One of the scenario's events, just before it is carried out."""

    time_ns: int
    action: str  # its key
    target: str | int


class AttemptStarted(NamedTuple):
    requests: Sequence[EngineRequest]  # the samples that are still open
    attempt: int  # from 0


class Chunk(NamedTuple):
    request: EngineRequest
    record: ChunkRecord


class Result(NamedTuple):
    """The client has been told how a sequence ended. A beam search has one for each beam."""

    request: EngineRequest
    record: SequenceRecord


class Unrouted(NamedTuple):
    """No replica was alive to take a request."""

    handle: int


# From each replica, whatever its scheduler.


class Added(NamedTuple):
    """Just before `Scheduler.add`."""

    replica: int
    requests: Sequence[EngineRequest]


class Aborted(NamedTuple):
    """Just before `Scheduler.abort`."""

    replica: int
    handles: Sequence[int]


class Planned(NamedTuple):
    """A plan as `schedule` gave it, just after the `Reported` of its `outputs`."""

    replica: int
    plan: StepPlan


class Scheduled(NamedTuple):
    """The runner has just executed a plan, in the order of launch."""

    replica: int
    plan: StepPlan
    output: ModelOutput
    ends_ns: Sequence[int]  # of its steps; empty for a plan without rows


class Updated(NamedTuple):
    """Just after `Scheduler.update`, and before the front end hears of it."""

    replica: int
    plan: StepPlan
    outputs: EngineOutputs


class Reported(NamedTuple):
    """The outputs of any other call to a scheduler, before the front end hears of them."""

    replica: int
    outputs: EngineOutputs


class HandedOver(NamedTuple):
    replica: int
    handoff: Handoff


class TransferStarted(NamedTuple):
    replica: int
    transfer: Transfer


class TransferEnded(NamedTuple):
    """The KV has been copied if `ok`, and the scheduler has not yet heard."""

    replica: int
    transfer: Transfer
    ok: bool


class ReplicaDied(NamedTuple):
    replica: int


# From our scheduler alone, in the order in which it decides.


class Admitted(NamedTuple):
    replica: int
    handle: int
    hit: int  # tokens found on the device


class Preempted(NamedTuple):
    replica: int
    handle: int


Event = (
    (Submitted | ClientEvent | AttemptStarted | Chunk | Result | Unrouted)
    | (Added | Aborted | Planned | Scheduled | Updated | Reported | HandedOver)
    | (TransferStarted | TransferEnded | ReplicaDied | Admitted | Preempted)
)

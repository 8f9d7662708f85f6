"""The scenario's keys for the stretch between the client and the scheduler."""

from typing import Annotated, Literal

from pydantic import Field

from testbed.scenario.fields import (
    NOT_BOOL,
    Count,
    Integer,
    Milliseconds,
    Name,
    Natural,
    Section,
    TokenId,
    builtin_or_plugin,
)


class CallOptions(Section):
    """How a request is served. Explicit requests, streams and traces all take these keys."""

    priority: Integer = 0
    """Lower goes first under the `priority` policy."""
    timeout_ms: Milliseconds | None = None
    """End the request as `timeout` this long after it arrived."""
    abort_after_ms: Milliseconds | None = None
    """The client aborts this long after the request arrived."""
    retries: Natural = 0
    """How often the client tries again after a timeout."""
    stream: bool = True
    """Send tokens as they come, or else all in the final chunk."""
    embedding: bool = False
    """Prefill, emit once and generate nothing."""
    stop_token_ids: list[TokenId] = []
    """Tokens that end the sequence."""
    stop_sequences: list[list[TokenId]] = []
    """Runs of tokens that end the sequence."""
    stop: list[Name] = []
    """Strings that end the sequence; no part of one reaches the client."""
    ignore_eos: bool = False
    """Go on past the model's end token."""
    max_thinking_tokens: Natural | None = None
    """Close the thinking span after this many tokens."""


class Event(Section):
    """Something done to the system at a given time."""

    at_ms: Milliseconds
    """When it happens."""
    abort: Name | None = None
    """Abort the request or the sample with this id."""
    disconnect: Name | None = None
    """The client of this request goes away."""
    nan_logits: Name | None = None
    """Put NaN in the next logits of this request."""
    shutdown: Literal["drain", "cancel"] | None = None
    """Stop taking requests, and finish or cancel the open ones."""


class Dispatch(Section):
    """How a step's outputs are handed to their requests."""

    workers: Annotated[int, Field(ge=0, le=256), NOT_BOOL] = 0
    """Threads; 0 dispatches serially."""


class Replicas(Section):
    """Several engines under one clock."""

    count: Count = 1
    """How many engines there are."""
    router: Annotated[str, builtin_or_plugin("round_robin", "least_loaded", "prefix_aware")] = (
        "round_robin"
    )
    """`round_robin`, `least_loaded`, `prefix_aware` or `MODULE:NAME`."""


class ServingSections(Section):
    """The top-level sections that `Scenario` inherits."""

    events: list[Event] = []
    """Things done to the system at given times."""
    dispatch: Dispatch = Field(default_factory=Dispatch)
    """How outputs are dispatched."""
    replicas: Replicas = Field(default_factory=Replicas)
    """How many engines there are, and how requests reach them."""

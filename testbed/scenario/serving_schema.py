"""The scenario's keys for the stretch between the client and the scheduler."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import (
    NOT_BOOL,
    Count,
    Integer,
    Milliseconds,
    Name,
    Natural,
    Part,
    Positive,
    Section,
    Seed,
    Share,
    TokenId,
    named_part,
)

MAX_WORKERS = 256
MAX_REPLICAS = 1024
Tokens = Annotated[list[TokenId], Field(min_length=1)]


class Guided(Section):
    """What the output must match. It takes one key, and needs an `hf` model."""

    json_schema: dict[str, Any] | None = None
    """JSON that this schema accepts."""
    regex: Annotated[str, Field(min_length=1, strict=True)] | None = None
    """Text that this regular expression matches as a whole."""
    choice: Annotated[list[Name], Field(min_length=1)] | None = None
    """One of these strings."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("needs exactly one of json_schema, regex and choice")
        return self

    def grammar(self) -> tuple[str, str]:
        """The key that was given, and its value as text or JSON."""
        kind, value = next((key, value) for key, value in self if value is not None)
        return kind, value if kind == "regex" else json.dumps(value)


class CallOptions(Section):
    """How a request is served. Explicit requests, streams and traces all take these keys."""

    priority: Integer = 0
    """Lower goes first under the `priority` policy."""
    tenant: Name | None = None
    """Whose request it is, for policies and routers."""
    guided: Guided | None = None
    """Allow only tokens that keep to a grammar."""
    timeout_ms: Milliseconds | None = None
    """End the request as `timeout` this long after it arrived, or after its last retry."""
    abort_after_ms: Milliseconds | None = None
    """The client aborts this long after the request arrived."""
    retries: Annotated[int, Field(ge=0, le=1000), NOT_BOOL] = 0
    """How often the client tries again after a timeout, a failed transfer or a dead replica."""
    stream: bool = True
    """Send tokens as they come, or else all in the final chunk."""
    stream_interval: Count | None = None
    """Replaces `streaming.interval` for this request."""
    embedding: bool = False
    """Prefill, emit once and generate nothing."""
    stop_token_ids: list[TokenId] = []
    """Tokens that end the sequence."""
    stop_sequences: list[Tokens] = []
    """Runs of tokens that end the sequence."""
    stop_container: Literal["list", "tuple", "array"] = "list"
    """What the client passes its stop tokens in. Results do not depend on it."""
    stop: list[Name] = []
    """Strings that end the sequence; no part of one reaches the client."""
    detokenize: bool = False
    """Return text as well as tokens. An `hf` model and `stop` strings imply it."""
    skip_special_tokens: bool = False
    """Keep special tokens, such as an ignored end token, out of the text."""
    ignore_eos: bool = False
    """Go on past the model's end token."""
    max_thinking_tokens: Natural | None = None
    """Close each thinking span after this many tokens."""


class Event(Section):
    """Something done to the system at a given time. It takes one key besides `at_ms`."""

    at_ms: Milliseconds
    """When it happens."""
    abort: Name | None = None
    """Abort the request or the sample with this id."""
    disconnect: Name | None = None
    """The client of this request goes away."""
    nan_logits: Name | None = None
    """Put NaN in the next logits of this request or sample."""
    raise_in_worker: Name | None = None
    """Raise when the next output of this request or sample is dispatched."""
    raise_in_teardown: Name | None = None
    """Raise in the first step of the teardown of this request or sample."""
    fail_transfer: Name | None = None
    """The next KV transfer of this request or sample fails."""
    kill_replica: Natural | None = None
    """This replica dies. Decode replicas are numbered from 0, and prefill replicas after them."""
    reset_cache: Literal["idle", "preempt"] | None = None
    """Empty each replica's prefix cache: only if no block is in use, or after preempting all."""
    shutdown: Literal["drain", "cancel"] | None = None
    """Stop taking requests, and finish or cancel the open ones."""

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        actions = [key for key in type(self).model_fields if key != "at_ms"]
        if sum(getattr(self, key) is not None for key in actions) != 1:
            raise ValueError(f"needs exactly one of {', '.join(actions)}")
        return self

    def action(self) -> tuple[str, str | int]:
        """The key that was given, and its value."""
        return next((key, value) for key, value in self if key != "at_ms" and value is not None)


class Delays(Section):
    """The time that passes between the components."""

    tokenize_ms: Milliseconds = 0.0
    """Tokenizing a request."""
    tokenize_ms_per_token: Annotated[float, Field(ge=0, le=1000), NOT_BOOL] = 0.0
    """Added to that for each token of the prompt."""
    submit_ms: Milliseconds = 0.0
    """From the front end to a scheduler."""
    abort_ms: Milliseconds = 0.0
    """The same for an abort. The call ends at once; the scheduler hears of it this much later."""
    disconnect_ms: Milliseconds = 0.0
    """Until the front end notices that a client has gone."""
    output_ms: Milliseconds = 0.0
    """For each chunk, the final one too, to reach the client."""


class Streaming(Section):
    """How tokens reach the client."""

    interval: Count = 1
    """After the first token, a chunk goes out for every so many tokens."""
    save_chunks: bool = False
    """Save the chunks with the run."""
    crash_after: Count | None = None
    """For testing: a replica crashes as it sends the chunk with this number in the run."""


class Thinking(Section):
    """The tokens around a thinking span, for `max_thinking_tokens`."""

    start_token: TokenId | None = None
    """Opens a thinking span. By default the output begins inside one."""
    end_tokens: Tokens | None = None
    """Close a span. By default `</think>` for an `hf` model, or else the highest token id."""

    def tokens(self, model: Any, has_tokenizer: bool) -> tuple[int | None, list[int]]:
        """The start token and the end tokens for this model."""
        default = [model.vocab_size - 1]
        if has_tokenizer:
            default = model.tokenizer.encode("</think>", add_special_tokens=False)
        return self.start_token, self.end_tokens or default


class Dispatch(Section):
    """How a step's outputs are handed to their requests."""

    workers: Annotated[int, Field(ge=0, le=MAX_WORKERS), NOT_BOOL] = 0
    """Threads; 0 dispatches serially."""
    interleave_seed: Seed | None = None
    """In place of real threads, interleave the workers' steps by this seed, for replay."""


class Transfer(Section):
    """The link from prefill to decode replicas."""

    latency_ms: Milliseconds = 0.0
    """The fixed time of a transfer."""
    gb_per_s: Annotated[Positive, Field(ge=1e-3)] | None = None
    """The bandwidth, for the KV of `pool.model` or `cost.model`; by default unlimited."""
    failure_rate: Share = 0.0
    """The share of transfers that fail."""


class PrefillSettings(Section):
    """Keys of `pool` and `scheduler` that are different on the prefill replicas."""

    num_blocks: Annotated[int, Field(ge=1, le=limits.POOL_BLOCKS), NOT_BOOL] | None = None
    """Usable blocks."""
    max_num_seqs: Annotated[int, Field(ge=1, le=limits.RUNNING_SEQUENCES), NOT_BOOL] | None = None
    """The most sequences that run at once."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in a step."""
    steps_in_flight: Annotated[int, Field(ge=1, le=2), NOT_BOOL] | None = None
    """2 plans each step while the one before it runs."""


class Replicas(Section):
    """Several engines under one clock, each with a pool and a scheduler of its own."""

    count: Annotated[int, Field(ge=1, le=MAX_REPLICAS), NOT_BOOL] = 1
    """Replicas that decode. Without prefill replicas they compute the prompts too."""
    prefill: Annotated[int, Field(ge=0, le=MAX_REPLICAS), NOT_BOOL] = 0
    """Disaggregated prefill: further replicas that compute prompts and send the KV on."""
    prefill_settings: PrefillSettings = Field(default_factory=PrefillSettings)
    """Where the prefill replicas differ."""
    router: Annotated[
        Part, named_part("round_robin", "least_loaded", "prefix_aware", "cache_aware")
    ] = "round_robin"
    """`round_robin`, `least_loaded`, `prefix_aware`, `cache_aware` or `MODULE:NAME`."""
    transfer: Transfer = Field(default_factory=Transfer)
    """The link from prefill to decode replicas."""


class ServingSections(Section):
    """The top-level sections that `Scenario` inherits."""

    events: list[Event] = []
    """Things done to the system at given times."""
    delays: Delays = Field(default_factory=Delays)
    """The time that passes between the components."""
    streaming: Streaming = Field(default_factory=Streaming)
    """How tokens reach the client."""
    thinking: Thinking = Field(default_factory=Thinking)
    """The tokens around a thinking span."""
    dispatch: Dispatch = Field(default_factory=Dispatch)
    """How outputs are dispatched."""
    replicas: Replicas = Field(default_factory=Replicas)
    """How many engines there are, and how requests reach them."""

    @model_validator(mode="after")
    def _killed_replicas_exist(self) -> Self:
        total = self.replicas.count + self.replicas.prefill
        for event in self.events:
            if event.kill_replica is not None and event.kill_replica >= total:
                raise ValueError(
                    f"kill_replica is {event.kill_replica}, but the last is {total - 1}"
                )
        return self

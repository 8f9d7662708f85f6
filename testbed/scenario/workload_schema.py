"""The scenario's keys for the workload: generated streams, traces and explicit requests."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import (
    NOT_BOOL,
    Count,
    Milliseconds,
    Name,
    PathText,
    Place,
    Positive,
    Section,
    Share,
    TokenCount,
)
from testbed.scenario.length_schema import Length
from testbed.scenario.request_schema import ExplicitRequest, RequestOptions, check_beams

RequestCount = Annotated[int, Field(ge=1, le=limits.REQUESTS), NOT_BOOL]
Rate = Annotated[float, Field(ge=1e-6, le=1e12), NOT_BOOL]


class SharedPrefix(Section):
    """Prompts that begin alike, as with a system prompt."""

    length: TokenCount
    """How many of a prompt's first tokens are shared. They count toward `prompt_len`."""
    groups: Count = 1
    """How many different prefixes there are; each request takes one at random."""
    share: Share = 1.0
    """The share of requests that have a prefix."""


class Variant(RequestOptions):
    """One entry of a `mix`: keys that replace the stream's or trace's for a share of requests."""

    weight: Positive = 1.0
    """How often it is drawn, relative to the other entries."""


class RandomAborts(Section):
    """Clients that give up at random moments."""

    share: Share
    """The share of requests that are aborted, unless they end first."""
    within_ms: Milliseconds
    """The abort comes at a uniform time up to this long after the request arrived."""


class ManyRequests(RequestOptions):
    """The keys that streams and traces share."""

    name: Name | None = None
    """Ids are `NAME-0`, `NAME-1`, ...; by default `trace`, or `s0`, `s1`, ... for streams."""
    start_ms: Milliseconds = 0.0
    """Added to every arrival time."""
    mix: list[Variant] = []
    """Settings to draw from, one entry for each request."""
    aborts: RandomAborts | None = None
    """Abort a share of the requests at random moments."""
    rate: Rate | None = None
    """Mean requests a second, or sessions where there are turns. It replaces a trace's times."""
    concurrency: RequestCount | None = None
    """In place of `rate`, a closed loop: this many are open, and one starts as another ends."""
    think_ms: Milliseconds = 0.0
    """From the end of a turn to the next turn of its session. A trace's `delay` replaces it."""

    @property
    def paced(self) -> bool:
        return self.rate is not None or self.concurrency is not None

    @model_validator(mode="after")
    def _one_pace(self) -> Self:
        if self.rate and self.concurrency:
            raise ValueError("takes rate or concurrency, not both; set the other to null")
        return self

    @model_validator(mode="after")
    def _enough_beams_in_mix(self) -> Self:
        for variant in self.mix:
            n = (variant if "n" in variant.model_fields_set else self).n
            check_beams(n, variant.beam_width or self.beam_width)
        return self


class Stream(ManyRequests):
    """Generated requests."""

    count: RequestCount | None = None
    """How many requests to make, or sessions where there are turns."""
    duration_ms: Milliseconds | None = None
    """Make requests for this long. With `count` too, the first to run out ends the stream."""
    arrival: Literal["poisson", "gamma", "constant"] = "poisson"
    """How the gaps between arrivals are distributed."""
    cv: Annotated[float, Field(ge=0.01, le=100), NOT_BOOL] = 1.0
    """For `gamma`: the gaps' standard deviation over their mean. Poisson has 1."""
    burst: RequestCount = 1
    """This many requests arrive together each time, at the same mean `rate`."""
    prompt_len: Length
    """A number or a distribution."""
    max_tokens: Length = 16
    """A number or a distribution."""
    prefix: SharedPrefix | None = None
    """Shared prompt prefixes."""
    turns: Annotated[int, Field(ge=1, le=limits.TURNS), NOT_BOOL] = 1
    """Requests in a session. Each adds `prompt_len` tokens to the previous prompt and output."""

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if not self.paced:
            raise ValueError("needs rate or concurrency")
        if self.concurrency and (self.arrival, self.burst) != ("poisson", 1):
            raise ValueError("arrival and burst need `rate`; a closed loop has no arrival times")
        if self.think_ms and "turns" not in self.model_fields_set:
            raise ValueError("think_ms needs `turns`")
        if self.count is None and self.duration_ms is None:
            raise ValueError("needs count or duration_ms")
        if self.cv != 1 and self.arrival != "gamma":
            raise ValueError("cv needs `arrival: gamma`")
        return self

    def expected_count(self) -> int:
        """How many requests it makes; an estimate under `duration_ms`."""
        sessions = self.count or self.concurrency or 0
        if self.rate and self.duration_ms is not None:
            sessions = min(round(self.rate * self.duration_ms / 1000), self.count or 2**63)
        return sessions * self.turns


class TraceColumns(Section):
    """Which of a trace's columns hold what, where their names are not recognised."""

    time: Name | None = None
    """The arrival time."""
    prompt_len: Name | None = None
    """The prompt's length in tokens."""
    output_len: Name | None = None
    """The output's length in tokens."""
    hash_ids: Name | None = None
    """A list with one id for each `hash_block_size` tokens of the prompt."""
    session: Name | None = None
    """Rows with the same value are the turns of one session."""
    delay: Name | None = None
    """From the end of the turn before; in ms, unless the name has a unit."""


class Trace(ManyRequests):
    """Recorded requests."""

    path: Any = Field(json_schema_extra={"type": "string"})
    """The file, relative to the scenario. In a Python dict, a DataFrame will do."""
    format: (
        Literal["azure", "mooncake", "vidur", "burstgpt", "bailian", "vllm", "sharegpt"] | None
    ) = None
    """By default detected from the columns."""
    limit: RequestCount | None = None
    """Replay only this many of the earliest requests."""
    speed: Annotated[float, Field(ge=1e-6, le=1e12), NOT_BOOL] = 1.0
    """2 replays the trace in half the time, at twice the rate."""
    hash_block_size: TokenCount | None = None
    """Prompt tokens for each hash id; by default 512, or 16 in Bailian traces."""
    columns: TraceColumns = Field(default_factory=TraceColumns)
    """Names of columns that are not recognised."""
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "days"] | None = None
    """The unit of times that are plain numbers; by default the format's."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How to read a date such as 01/02/2024."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where a number such as 1,234 could be read both ways."""
    sessions: Literal["recorded", "wait"] = "recorded"
    """With `wait`, a turn also waits for the end of the one before."""
    turn_input: Literal["whole", "new"] = "whole"
    """Whether a later turn's length counts its whole prompt, or only its new tokens."""
    tokenizer: PathText | None = None
    """For conversations: a Hugging Face name, folder or tokenizer.json. By default the model's."""

    @model_validator(mode="after")
    def _speed_needs_times(self) -> Self:
        if self.paced and self.speed != 1:
            raise ValueError("speed scales recorded times, which rate and concurrency replace")
        return self

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Trace) else {"path": data}

    @field_validator("path")
    @classmethod
    def _file_or_frame(cls, path: Any) -> Any:
        if (isinstance(path, str) and path) or hasattr(path, "__fspath__"):
            return str(path)
        if hasattr(path, "columns"):
            return path
        raise ValueError("should be the path of a file")


class WorkloadSection(Section):
    """Any mix of a trace, generated streams and explicit requests."""

    trace: Trace | None = None
    """Recorded requests."""
    streams: list[Stream] = []
    """Generated requests."""
    requests: list[ExplicitRequest] = []
    """Requests written out one by one."""

    @model_validator(mode="after")
    def _some_but_not_too_many(self) -> Self:
        if self.trace is None and not self.streams and not self.requests:
            raise ValueError("needs a trace, streams or requests")
        total = sum(stream.expected_count() for stream in self.streams)
        if total > limits.REQUESTS:
            raise ValueError(f"{total:,} requests are over the limit of {limits.REQUESTS:,}")
        if len(set(self.names())) < len(self.names()):
            raise ValueError("two streams, or a stream and the trace, have the same name")
        return self

    def names(self) -> list[str]:
        """Of the streams and the trace."""
        names = [stream.name or f"s{number}" for number, stream in enumerate(self.streams)]
        return [*names, self.trace.name or "trace"] if self.trace else names

    def all_options(self) -> Iterator[tuple[Place, RequestOptions]]:
        """Every mapping that takes a request's keys, with its place in the scenario."""
        for number, request in enumerate(self.requests):
            yield ("workload", "requests", number), request
        many: list[tuple[Place, ManyRequests]] = [
            (("workload", "streams", number), stream) for number, stream in enumerate(self.streams)
        ]
        for place, source in many + ([(("workload", "trace"), self.trace)] if self.trace else []):
            yield place, source
            for number, variant in enumerate(source.mix):
                yield (*place, "mix", number), variant

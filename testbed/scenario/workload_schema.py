"""The scenario's keys for requests: explicit ones, generated streams and traces."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import (
    NOT_BOOL,
    Count,
    Milliseconds,
    Name,
    Natural,
    PathText,
    Place,
    Positive,
    Section,
    Seed,
    Share,
    TokenCount,
    TokenId,
)
from testbed.scenario.length_schema import Length
from testbed.scenario.serving_schema import CallOptions

Samples = Annotated[int, Field(ge=1, le=limits.SAMPLES), NOT_BOOL]
RequestCount = Annotated[int, Field(ge=1, le=limits.REQUESTS), NOT_BOOL]
Rate = Annotated[float, Field(ge=1e-6, le=1e12), NOT_BOOL]
Float32 = Annotated[float, Field(ge=-3e38, le=3e38), NOT_BOOL]


class Sampling(Section):
    """How tokens are drawn. A request's keys lie over those of the top-level section."""

    temperature: Annotated[float, Field(ge=0, le=1e6), NOT_BOOL] = 1.0
    """0 is greedy."""
    top_k: Annotated[int, Field(ge=-1, lt=2**31), NOT_BOOL] = 0
    """Keep the best k tokens; 0 and -1 mean off."""
    top_p: Annotated[float, Field(ge=1e-38, le=1), NOT_BOOL] = 1.0
    """Keep the best tokens that hold this share of the mass."""
    min_p: Share = 0.0
    """Keep tokens at least this likely, relative to the best."""
    filter_order: Literal["top_k_first", "joint"] = "top_k_first"
    """Whether `top_p` is a share of what `top_k` kept, or of the whole row."""
    algorithm: Literal["inverse_cdf", "rejection"] = "inverse_cdf"
    """One inverse-CDF lookup, or pivot rejection."""
    seed: Seed | None = None
    """By default derived from the scenario's seed and the request's id."""
    logprobs: Literal["raw", "processed"] | None = None
    """Report each token's logprob, before any processing or as drawn."""
    top_logprobs: Annotated[int, Field(ge=0, le=32), NOT_BOOL] = 0
    """Also report the logprobs of this many best tokens."""
    logit_bias: dict[TokenId, Float32] = {}
    """Added to the logits of these tokens."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6), NOT_BOOL] = 1.0
    """Scales down the logits of tokens in the prompt or the output."""
    presence_penalty: Float32 = 0.0
    """Subtracted from the logits of tokens in the output."""
    frequency_penalty: Float32 = 0.0
    """Subtracted once for each time that a token is in the output."""
    no_repeat_ngram_size: Natural = 0
    """Ban tokens that would repeat a run of this many."""
    min_tokens: Natural = 0
    """Ban end tokens until the output is this long."""
    allowed_tokens: Annotated[list[TokenId], Field(min_length=1)] | None = None
    """Ban every token but these."""

    @field_validator("temperature")
    @classmethod
    def _zero_or_usable(cls, temperature: float) -> float:
        if 0 < temperature < 1e-6:
            raise ValueError("should be 0, or from 1e-6 to 1e6")
        return temperature

    def given(self) -> dict[str, Any]:
        """The keys that were written, without the defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` for the keys that were not written."""
        return defaults.model_copy(update=self.given()) if self.model_fields_set else defaults


def _check_beams(n: int, beam_width: int | None) -> None:
    if beam_width is not None and n > beam_width:
        raise ValueError(f"n is {n}, but beam_width gives only {beam_width} beams")


class RequestOptions(CallOptions):
    """What a request asks for. Explicit requests, streams and traces all take these keys."""

    n: Samples = 1
    """How many sequences come back: independent samples, or the best beams."""
    beam_width: Samples | None = None
    """Search with this many beams in place of sampling."""
    length_penalty: Annotated[float, Field(ge=-10, le=10), NOT_BOOL] = 1.0
    """A finished beam's score is its logprob over its length to this power."""
    early_stopping: bool | Literal["never"] = False
    """When a beam search ends, as in transformers."""
    cache_salt: Name | None = None
    """Requests share cached blocks only under the same salt."""
    sampling: Sampling = Field(default_factory=Sampling)
    """Keys that replace those of the top-level `sampling`."""

    @model_validator(mode="after")
    def _enough_beams(self) -> Self:
        _check_beams(self.n, self.beam_width)
        return self

    @field_serializer("sampling")
    def _only_given(self, sampling: Sampling) -> dict[str, Any]:
        # Written-out defaults would hide the top-level section when the dump is read again.
        return sampling.given()


class ExplicitRequest(RequestOptions):
    """One request, written out."""

    id: Name | None = None
    """The caller's id; by default `request-N`. It may be used again once it has ended."""
    at_ms: Milliseconds = 0.0
    """When it arrives."""
    prompt: Annotated[list[TokenId], Field(min_length=1)] | str | None = None
    """Token ids, or text for an `hf` model."""
    prompt_len: TokenCount | None = None
    """In place of `prompt`: the length of a pseudo-random prompt made from the id."""
    max_tokens: TokenCount = 16
    """The most tokens to generate."""
    batch: Name | None = None
    """Requests with the same `batch` and `at_ms` are submitted in one call."""

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if (self.prompt is None) == (self.prompt_len is None):
            raise ValueError("needs exactly one of prompt and prompt_len")
        return self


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
            _check_beams(n, variant.beam_width or self.beam_width)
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
    """Requests in a session. A later one has the last prompt and output before its `prompt_len`."""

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
    """With `wait`, a turn arrives at its recorded time or after the one before has ended."""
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
        names = [stream.name or f"s{number}" for number, stream in enumerate(self.streams)]
        names += [self.trace.name or "trace"] if self.trace else []
        if len(set(names)) < len(names):
            raise ValueError("two streams, or a stream and the trace, have the same name")
        return self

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

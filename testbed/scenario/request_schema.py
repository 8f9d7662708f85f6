"""The scenario's keys for one request and its sampling."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import (
    NOT_BOOL,
    Milliseconds,
    Name,
    Natural,
    Section,
    Seed,
    Share,
    TokenCount,
    TokenId,
)
from testbed.scenario.serving_schema import CallOptions

Samples = Annotated[int, Field(ge=1, le=limits.SAMPLES), NOT_BOOL]
Float32 = Annotated[float, Field(ge=-3e38, le=3e38), NOT_BOOL]


class Sampling(Section):
    """How tokens are drawn. A request's keys override those of the top-level section."""

    temperature: Annotated[float, Field(ge=0, le=1e6), NOT_BOOL] = 1.0
    """Under 1e-6 it is greedy."""
    top_k: Annotated[int, Field(ge=-1, lt=2**31), NOT_BOOL] = 0
    """Keep the best k tokens; 0 and -1 mean off."""
    top_p: Share = 1.0
    """Keep the best tokens that hold this share of the mass."""
    min_p: Share = 0.0
    """Keep tokens at least this likely, relative to the best."""
    filter_order: Literal["top_k_first", "joint", "min_p_first"] = "top_k_first"
    """`top_p` is a share of what `top_k` kept, of the whole row, or of what `min_p` kept too."""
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
    def _greedy_if_tiny(cls, temperature: float) -> float:
        return temperature if temperature >= 1e-6 else 0.0

    def given(self) -> dict[str, Any]:
        """The keys that were written, without the defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` for the keys that were not written."""
        return defaults.model_copy(update=self.given()) if self.model_fields_set else defaults


def check_beams(n: int, beam_width: int | None) -> None:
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
        check_beams(self.n, self.beam_width)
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

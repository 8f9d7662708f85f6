"""Turns a request's options into what the engine needs, once for all that share them."""

from dataclasses import dataclass

from testbed.core.plan import Model, Sampling
from testbed.core.request import Beams
from testbed.scenario.fields import to_ns
from testbed.scenario.request_schema import RequestOptions


@dataclass(frozen=True, slots=True)
class Settings:
    options: RequestOptions
    sampling: Sampling
    n: int
    priority: int
    salt: str | None
    tenant: str | None
    jobs: range  # a beam search is one job, however many beams it returns
    beams: Beams | None
    timeout_ns: int | None
    interval: int  # tokens to a chunk; 0 sends all in the last
    text: bool  # the output is decoded
    steered: bool  # the host decides by each token how the sequence goes on
    needs_host: bool  # for that, or for a grammar
    watched: bool  # each token goes through the dispatcher as it comes
    refusal: str | None  # why such a request cannot be served


def end_tokens(options: RequestOptions, model: Model) -> tuple[int, ...]:
    """The single tokens that end a sequence."""
    own = () if options.ignore_eos else model.end_tokens
    return tuple(dict.fromkeys((*own, *options.stop_token_ids)))


@dataclass
class SettingsCache:
    model: Model
    max_model_len: int | None
    interval: int
    watch_all: bool
    always_text: bool
    builtin_engine: bool

    def __post_init__(self) -> None:
        self._known: dict[int, Settings] = {}  # each keeps its options alive, and so their id

    def of(self, options: RequestOptions) -> Settings:
        try:
            return self._known[id(options)]
        except KeyError:
            return self._known.setdefault(id(options), self._derive(options))

    def _derive(self, options: RequestOptions) -> Settings:
        text = self.always_text or options.detokenize or bool(options.stop)
        steered = bool(options.stop) or options.max_thinking_tokens is not None
        beams, refusal = None, None
        if options.beam_width:
            beams = Beams(options.beam_width, options.length_penalty, options.early_stopping)
        if beams and (steered or options.stop_sequences or options.embedding):
            refusal = "beam search takes no stop, stop_sequences, max_thinking_tokens or embedding"
        elif beams and options.guided:
            refusal = "beam search takes no guided"
        elif options.embedding and options.n > 1:
            refusal = "an embedding request takes no n"
        elif text and not self.model.has_text:
            refusal, text = "stop and detokenize need a model with a tokenizer", False
        # Another engine goes on past these, until the front end has seen one and aborts it.
        unknown_stops = (options.stop or options.stop_sequences) and not self.builtin_engine
        return Settings(
            options=options,
            sampling=self._sampling(options),
            n=options.n,
            priority=options.priority,
            salt=options.cache_salt,
            tenant=options.tenant,
            jobs=range(1 if beams else options.n),
            beams=beams,
            timeout_ns=None if options.timeout_ms is None else to_ns(options.timeout_ms),
            interval=(options.stream_interval or self.interval) if options.stream else 0,
            text=text,
            steered=steered and not refusal,
            needs_host=(steered and not refusal) or options.guided is not None,
            watched=not beams and bool(self.watch_all or unknown_stops),
            refusal=refusal,
        )

    def _sampling(self, options: RequestOptions) -> Sampling:
        given = {key: value for key, value in options.sampling if key != "seed"}
        given["logit_bias"] = tuple(given["logit_bias"].items())
        if given["allowed_tokens"] is not None:
            given["allowed_tokens"] = tuple(given["allowed_tokens"])
        if given["top_logprobs"]:
            given["logprobs"] = given["logprobs"] or "raw"
        return Sampling(
            **given,
            end_tokens=end_tokens(options, self.model),
            stop_sequences=tuple(map(tuple, options.stop_sequences)),
            guided=options.guided.grammar() if options.guided else None,
            beam=bool(options.beam_width),
            embedding=options.embedding,
        )

"""Turns a request's options into what the engine needs, once for all that share them."""

from typing import Any

from testbed.core.plan import Model, Sampling
from testbed.engine.job import Settings


def end_tokens(options: Any, model: Model) -> tuple[int, ...]:
    """The single tokens that end a sequence."""
    own = () if options.ignore_eos else model.end_tokens
    return tuple(dict.fromkeys((*own, *options.stop_token_ids)))


class SettingsCache:
    def __init__(self, model: Model, watch_all: bool, always_text: bool) -> None:
        self.model, self.watch_all, self.always_text = model, watch_all, always_text
        self._known: dict[int, Settings] = {}  # each keeps its options alive, and so their id

    def of(self, options: Any) -> Settings:
        try:
            return self._known[id(options)]
        except KeyError:
            return self._known.setdefault(id(options), self._derive(options))

    def _derive(self, options: Any) -> Settings:
        sampling, beams = self._sampling(options), options.beam_width or 0
        text = self.always_text or options.detokenize or bool(options.stop)
        thinks = options.max_thinking_tokens is not None
        depends_on_tokens = sampling.end_tokens or options.stop_sequences or text or thinks
        refusal = None
        if beams and (options.stop or options.stop_sequences or thinks or options.embedding):
            refusal = "beam search takes no stop, stop_sequences, max_thinking_tokens or embedding"
        elif options.embedding and options.n > 1:
            refusal = "an embedding request takes no n"
        elif text and not self.model.has_text:
            refusal, text = "stop and detokenize need a model with a tokenizer", False
        return Settings(
            options=options,
            sampling=sampling,
            n=options.n,
            jobs=range(1 if beams else options.n),
            beam_width=beams,
            priority=options.priority,
            salt=options.cache_salt,
            timeout_ns=None if options.timeout_ms is None else round(options.timeout_ms * 1e6),
            watched=not beams and bool(self.watch_all or depends_on_tokens or not sampling.plain),
            text=text,
            refusal=refusal,
        )

    def _sampling(self, options: Any) -> Sampling:
        given = {key: value for key, value in options.sampling if key != "seed"}
        given["logit_bias"] = tuple(given["logit_bias"].items())
        if given["allowed_tokens"] is not None:
            given["allowed_tokens"] = tuple(given["allowed_tokens"])
        if given["top_logprobs"]:
            given["logprobs"] = given["logprobs"] or "raw"
        return Sampling(
            **given,
            end_tokens=end_tokens(options, self.model),
            beam=bool(options.beam_width),
            embedding=options.embedding,
        )

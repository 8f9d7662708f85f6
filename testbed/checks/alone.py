"""What a request yields when it runs alone: no pool, scheduler, plug-in or fault is involved.

It is written for plainness, and apart from the code that it checks. Only the model's NumPy
statement and the sound CPU sampler are shared, since their arithmetic defines the tokens; the
float64 reference judges each of that sampler's draws.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from testbed.backends.cpu_model import log_softmax
from testbed.core.errors import InvariantError
from testbed.core.plan import Logprobs, Sampler
from testbed.core.request import Request, derive_seed
from testbed.models.lengths import LengthsModel
from testbed.sampling import reference
from testbed.sampling.arrays import HOST
from testbed.sampling.validation import DEFAULTS, checked_call

_LOGITS_AT_ONCE = 2**20
_FILTERS = ("temperature", "top_k", "top_p", "min_p", "filter_order", "algorithm")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")


class Alone(NamedTuple):
    tokens: list[int]
    outcome: str | None  # length, stop or error; None if it was cut off at `most` tokens
    text: str
    logprobs: list[Logprobs]
    score: float | None = None
    total: float | None = None  # of a beam's logprobs

    def columns(self) -> dict[str, Any]:
        """What its result's further columns must hold."""
        drawn, total = [entry.logprob for entry in self.logprobs], self.total
        if drawn:
            total = float(np.cumsum(drawn, dtype=np.float32)[-1])
        tops = self.logprobs if any(entry.top_tokens for entry in self.logprobs) else []
        return {
            "logprobs": drawn or None,
            "cumulative_logprob": total,
            "top_tokens": [list(entry.top_tokens) for entry in tops] or None,
            "top_logprobs": [list(entry.top_logprobs) for entry in tops] or None,
            "score": self.score,
        }


class RunAlone:
    def __init__(
        self,
        model: Any,
        thinking_tokens: tuple[int | None, list[int]],
        sampler: Sampler,
        max_length: int | None = None,
    ) -> None:
        self.model, self.thinking_tokens, self._sampler = model, thinking_tokens, sampler
        self._has_logits = not isinstance(model, LengthsModel)
        self._max_length = max_length

    def _max_tokens(self, request: Request) -> int:
        room = self._max_length - request.prompt_len if self._max_length else request.max_tokens
        return min(request.max_tokens, room)

    def sample(
        self, request: Request, number: int = 0, most: int | None = None, guess: Sequence[int] = ()
    ) -> Alone:
        """Sample `number` of a request, up to its end or to `most` tokens.

        A `guess` changes only the speed: the draws after each of its prefixes are made at once,
        and serve for as long as it is right.
        """
        options, prompt = request.options, request.prompt().tolist()
        seed = derive_seed(request.seed, number)
        out: list[int] = []
        logprobs: list[Logprobs] = []
        outcome = "stop" if options.embedding else None
        guess = guess[: _LOGITS_AT_ONCE // self.model.vocab_size] if self._has_logits else ()
        ahead = self._draw(options, prompt, [*guess[:-1]], 0, seed) if guess else []
        can_stop = self._ends(options) or options.stop_sequences or options.stop
        while outcome is None and len(out) != most:
            forced, at = self._forced(options, prompt, out), len(out)
            if forced is None and at < len(ahead):
                token, logprob = ahead[at]
            else:
                ((token, logprob),) = self._draw(options, prompt, out, at, seed, forced)
            if at < len(ahead) and token != guess[at]:
                ahead = []
            if token < 0:
                outcome = "error"
                break
            out.append(token)
            logprobs += [] if logprob is None else [logprob]
            if can_stop and (text := self._text_before_stop(options, out)) is not None:
                return Alone(out, "stop", text, logprobs)
            if len(out) == self._max_tokens(request):
                outcome = "length"
        return Alone(out, outcome, self._text(options, out), logprobs)

    def beams(self, request: Request) -> list[Alone] | None:
        """The finished beams, best first; None if a row fails."""
        options, prompt = request.options, request.prompt().tolist()
        width, ends, penalty = options.beam_width, self._ends(options), options.length_penalty
        running: list[tuple[np.float32, list[int]]] = [(np.float32(0), [])]
        finished: list[Alone] = []
        max_tokens = self._max_tokens(request)
        for length in range(1, max_tokens + 1):
            totals = np.stack([s + self._beam_row(options, prompt, out) for s, out in running])
            best = np.argsort(-totals, axis=None, kind="stable")[: max(2, 1 + len(ends)) * width]
            places = [divmod(at, totals.shape[1]) for at in best.tolist()]
            ranked = [
                (totals[b, t], [*running[b][1], t]) for b, t in places if totals[b, t] > -np.inf
            ]
            if not ranked:
                return None
            last = length == max_tokens
            for total, out in ranked[:width]:
                if out[-1] in ends or last:
                    stopped = out[-1] in ends
                    text = self._text(options, out[: len(out) - stopped])
                    outcome = "stop" if stopped else "length"
                    score = float(total) / length**penalty
                    finished.append(Alone(out, outcome, text, [], score, float(total)))
            finished = sorted(finished, key=lambda beam: -(beam.score or 0.0))[:width]
            running = [(total, out) for total, out in ranked if out[-1] not in ends][:width]
            if not running:
                break
            if len(finished) == width:
                hopeful = options.early_stopping == "never" and penalty > 0
                reach = float(running[0][0]) / (max_tokens if hopeful else length) ** penalty
                if options.early_stopping is True or reach <= (finished[-1].score or 0.0):
                    break
        return finished

    def _ends(self, options: Any) -> set[int]:
        return {*options.stop_token_ids, *(() if options.ignore_eos else self.model.end_tokens)}

    def _draw(
        self,
        options: Any,
        prompt: list[int],
        out: list[int],
        first: int,
        seed: int,
        forced: int | None = None,
    ) -> list[tuple[int, Logprobs | None]]:
        """The token that follows `out[:position]`, for each position from `first` to its end."""
        given, positions = options.sampling, np.arange(first, len(out) + 1)
        mode = given.logprobs or ("raw" if given.top_logprobs else None)
        if not self._has_logits:
            token = int(self.model.tokens(seed, 1, len(out))[0]) if forced is None else forced
            top = min(given.top_logprobs, 1)
            return [(token, Logprobs(0.0, (token,) * top, (0.0,) * top) if mode else None)]
        logits = self.model.logits_after(prompt + out, len(prompt) + positions)
        if forced is None:
            filters = ((name, getattr(given, name)) for name in _FILTERS)
            arguments = {name: value for name, value in filters if value != DEFAULTS[name]}
            arguments |= self._edits(options, prompt, out, positions)
        else:
            arguments = {"allowed_bitmask": _bitmask([forced], self.model.vocab_size)}
        if mode:
            arguments |= {"logprobs": mode, "top_logprobs": given.top_logprobs}
        seeds = np.full(len(positions), seed, np.uint64)
        drawn = self._sampler(logits, seed=seeds, position=positions, **arguments)
        return [(token, _logprobs(drawn, row)) for row, token in enumerate(drawn.tokens.tolist())]

    def _beam_row(self, options: Any, prompt: list[int], out: list[int]) -> Any:
        logits = self.model.logits(prompt + out)
        row = log_softmax(logits)
        if not abs(row - logits + np.logaddexp.reduce(logits, dtype=np.float64)).max() < 1e-4:
            raise InvariantError("logprobs_match_source_row", "a beam's are not its log_softmax")
        arguments = (
            self._edits(options, prompt, out, np.array([len(out)])) if self._has_logits else {}
        )
        edits = checked_call(row[None], arguments, HOST).edits
        return row if edits is None else reference.edit(row, edits, 0)

    def _edits(
        self, options: Any, prompt: list[int], out: list[int], positions: Any
    ) -> dict[str, Any]:
        given = options.sampling
        edits = {name: getattr(given, name) for name in _PENALTIES}
        if tuple(edits.values()) == (1, 0, 0, 0):
            edits = {}
        if given.min_tokens and (ends := self._ends(options)):
            edits |= {"min_tokens": given.min_tokens, "end_tokens": sorted(ends)}
        if edits:
            history = np.tile(np.array(prompt + out, np.int32), (len(positions), 1))
            edits |= {"history": history, "history_len": len(prompt) + positions}
            edits["prompt_len"] = len(prompt)
        if given.logit_bias:
            edits["logit_bias"] = given.logit_bias
        if given.allowed_tokens is not None:
            edits["allowed_bitmask"] = _bitmask(given.allowed_tokens, self.model.vocab_size).repeat(
                len(positions), axis=0
            )
        return edits

    def _forced(self, options: Any, prompt: list[int], out: list[int]) -> int | None:
        budget, (start, end) = options.max_thinking_tokens, self.thinking_tokens
        if budget is None:
            return None
        opened_in_prompt = start is None or (
            start in prompt and not _contains(prompt[-prompt[::-1].index(start) - 1 :][1:], end)
        )
        thought: list[int] | None = [] if opened_in_prompt else None  # of the open span
        for token in out:
            if thought is None:
                thought = [] if token == start else None
            else:
                thought = None if [*thought, token][-len(end) :] == end else [*thought, token]
        return None if thought is None or len(thought) < budget else end[len(thought) - budget]

    def _text(self, options: Any, out: list[int]) -> str:
        """The models that are run alone spell each token by itself."""
        skipped = self.model.special_tokens if options.skip_special_tokens else ()
        return self.model.decode([token for token in out if token not in skipped])

    def _text_before_stop(self, options: Any, out: list[int]) -> str | None:
        """If the last token completes a stop, the text before the one that begins first."""
        if len(out) <= options.sampling.min_tokens:
            return None
        runs = [[token] for token in self._ends(options)] + options.stop_sequences
        texts = [self._text(options, out[: -len(run)]) for run in runs if out[-len(run) :] == run]
        if options.stop:
            text, old = self._text(options, out), len(self._text(options, out[:-1]))
            for string in options.stop:
                starts = [at for at in range(len(text)) if text.startswith(string, at)]
                texts += [text[:at] for at in starts if at + len(string) > old]
        return min(texts, key=len, default=None)


def _logprobs(drawn: Any, row: int) -> Logprobs | None:
    if drawn.logprobs is None:
        return None
    best = [] if drawn.top_tokens is None else drawn.top_tokens[row].tolist()
    top = tuple(token for token in best if token >= 0)
    values = tuple(drawn.top_logprobs[row, : len(top)].tolist()) if top else ()
    return Logprobs(float(drawn.logprobs[row]), top, values)


def _contains(tokens: list[int], run: list[int]) -> bool:
    return any(tokens[at : at + len(run)] == run for at in range(len(tokens)))


def _bitmask(tokens: list[int], vocab: int) -> Any:
    words = np.zeros((1, -(-vocab // 32)), np.uint32)
    for token in tokens:
        words[0, token // 32] |= 1 << token % 32
    return words.view(np.int32)

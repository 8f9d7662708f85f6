"""What a runner knows of each slot: its tokens, how many of them have KV, and its settings."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from testbed.backends.cpu_model import layout
from testbed.core.errors import InputError
from testbed.core.plan import Ints, Sampling
from testbed.core.step import BeamUpdate, NewRequest
from testbed.core.token_store import TokenStore

_ENDLESS = 2**31 - 1
_WORDS = layout.ROW.itemsize // 4
_LOGPROBS = {
    None: layout.NO_LOGPROBS,
    "raw": layout.RAW_LOGPROBS,
    "processed": layout.PROCESSED_LOGPROBS,
}


def logprob_mode(sampling: Sampling) -> str | None:
    return sampling.logprobs or ("raw" if sampling.top_logprobs else None)


@lru_cache(maxsize=256)
def bitmask(allowed: tuple[int, ...] | None, vocab: int) -> Ints:
    bits = np.full(-(-vocab // 32) * 32, allowed is None)
    bits[_in_vocabulary("allowed_tokens", allowed or (), vocab)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _in_vocabulary(name: str, tokens: Any, vocab: int) -> list[int]:
    if not all(0 <= token < vocab for token in tokens):
        raise InputError(f"{name} must lie in the vocabulary of {vocab}")
    return list(tokens)


class RequestStates:
    """`in_kernel` says whether the model's own loop can sample a request. `edits` is false for a
    model that ignores bias, penalties and bans, and `stops` where the scheduler ends every row.
    """

    def __init__(
        self,
        slots: int,
        vocab: int,
        in_kernel: Callable[[Sampling], bool],
        edits: bool,
        stops: bool,
    ) -> None:
        self.records = np.zeros(slots, layout.ROW)
        self.history, self.lists = TokenStore(slots), TokenStore(slots)
        self.sampling = [Sampling()] * slots
        self.vocab, self._in_kernel, self._edits, self._stops = vocab, in_kernel, edits, stops
        # Memoryviews write single numbers several times faster than records do.
        self._words, self._seeds = self.records.view(np.int32).data, self.records["seed"].data
        self._packed = lru_cache(maxsize=256)(self._pack)
        self._last: tuple[Any, ...] = (None,)

    @property
    def stores(self) -> tuple[Any, ...]:
        history, lists = self.history, self.lists
        return self.records, history.data, history.extents, lists.data, lists.extents

    def open(self, new: NewRequest) -> None:
        slot, sampling, computed = new.slot, new.sampling, new.computed
        if sampling is not self._last[0]:  # most requests share one, and hashing it is slow
            self._last = sampling, *self._packed(sampling)
        _, record, lists = self._last
        words, at = self._words, slot * _WORDS
        words[at : at + _WORDS] = record
        self.sampling[slot], self._seeds[slot] = sampling, new.seed
        words[at + _SLOT], words[at + _PROMPT_LEN] = slot, new.prompt_len
        if computed:
            words[at + _COMPUTED], words[at + _UNVERIFIED] = computed, True
        if self._stops and new.max_len < _ENDLESS:
            words[at + _MAX_LEN] = new.max_len
        self.history.set(slot, new.tokens)
        if len(lists):
            self.lists.set(slot, lists)

    def update_beams(self, update: BeamUpdate) -> None:
        moves = [(s, p) for s, p in zip(*(a.tolist() for a in update[:2]), strict=True) if s != p]
        for new in [self._copy_of(parent, slot) for slot, parent in moves]:
            self.open(new)
        self.history.append_each(update.slots, update.tokens)

    def tokens(self, slot: int, ahead: int = 0) -> Ints:
        """The prompt and the output so far, and `ahead` of the drafts that lie after them."""
        history = self.history
        return history.data[history.starts[slot] :][: history.lengths[slot] + ahead]

    def _copy_of(self, parent: int, slot: int) -> NewRequest:
        words, tokens = self._words[parent * _WORDS :], self.history.get(parent).copy()
        sizes = words[_PROMPT_LEN], words[_MAX_LEN], words[_COMPUTED]
        return NewRequest(slot, tokens, *sizes, self.sampling[parent], self._seeds[parent])

    def _pack(self, sampling: Sampling) -> tuple[memoryview, Ints]:
        """The words of a new slot's record, and its lists."""
        edits = sampling if self._edits and self._in_kernel(sampling) else Sampling()
        bias, vocab = dict(edits.logit_bias), self.vocab
        # A stop id outside the vocabulary is never drawn, so it needs no ban.
        ends = [token for token in edits.end_tokens if token < vocab and edits.min_tokens]
        stops = [*((token,) for token in sampling.end_tokens), *sampling.stop_sequences]
        stops = [stop for stop in stops if self._stops and max(stop) < vocab]
        stop_words = [word for stop in stops for word in (len(stop), *stop)]
        mask = () if edits.allowed_tokens is None else bitmask(edits.allowed_tokens, vocab)
        penalties = edits.repetition_penalty, edits.presence_penalty, edits.frequency_penalty
        penalised, kind = penalties != (1, 0, 0), _LOGPROBS[logprob_mode(sampling)]
        bans = edits.no_repeat_ngram_size or ends
        needs = {
            layout.EDITS: edits.edits_logits,
            layout.PENALTIES: penalised,
            layout.HISTORY: penalised or bans or any(len(stop) > 1 for stop in stops),
            layout.STOPS: stops,
            layout.LOGPROBS: kind,
        }
        fields = {
            "sampled_by": layout.IN_KERNEL if self._in_kernel(sampling) else layout.ON_HOST,
            "active": 1,
            "check_end": _ENDLESS,
            "max_len": _ENDLESS,
            "temperature": sampling.temperature,
            "top_k": min(sampling.top_k, _ENDLESS),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": penalties[0],
            "presence_penalty": penalties[1],
            "frequency_penalty": penalties[2],
            "no_repeat_ngram_size": min(edits.no_repeat_ngram_size, _ENDLESS),
            "min_tokens": min(sampling.min_tokens, _ENDLESS),
            "top_logprobs": sampling.top_logprobs,
            "variant": 3 * (sampling.filter_order == "joint") + kind,
            "needs": sum(flag for flag, needed in needs.items() if needed),
            "bias_count": len(bias),
            "end_count": len(ends),
            "stop_words": len(stop_words),
            "mask_words": len(mask),
        }
        record = np.zeros(1, layout.ROW)
        for name, value in fields.items():
            record[name] = value
        values = np.array(list(bias.values()), np.float32).view(np.int32)
        lists = _in_vocabulary("logit_bias", bias, vocab), values, ends, stop_words, mask
        words = np.concatenate([np.array(part, np.int32) for part in lists])
        return record.view(np.int32).data, words


_SLOT, _COMPUTED, _PROMPT_LEN, _MAX_LEN, _UNVERIFIED = map(
    layout.word_of, ("slot", "computed", "prompt_len", "max_len", "unverified")
)

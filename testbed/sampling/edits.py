"""From the forms in which callers give biases, histories and bans to padded matrices."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from testbed.core.sampling import Array, Edits
from testbed.sampling.arrays import library_of
from testbed.sampling.parameters import RULES, Rule, checked_array, host_numbers, per_row, require

TOKENS = Rule("int64", -(1 << 63), (1 << 63) - 1, "token ids")
_WORDS = Rule("int32", -(1 << 31), (1 << 31) - 1, "int32")
# The parameters that act on a history, and the values that turn them off.
OFF = {
    "prompt_len": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
}


def checked_edits(
    given: dict[str, Any], rows: int, vocab: int, device: int, places: int | None = None
) -> Edits | None:
    """The edits that the keyword arguments in `given` ask for, or None if they ask for none."""
    edits = Edits(**{name: per_row(name, given[name], rows, device) for name in OFF})
    if given["logit_bias"] is not None:
        edits.bias_tokens, edits.bias_values = _bias(given["logit_bias"], rows, vocab, device)
    if given["end_tokens"] is not None:
        edits.end_tokens = _token_list("end_tokens", given["end_tokens"], rows, vocab, device)
    elif _is_on(edits, "min_tokens"):
        raise ValueError("min_tokens needs end_tokens: the tokens to hold back")
    if given["allowed_bitmask"] is not None:
        edits.allowed_bitmask = _bitmask(given["allowed_bitmask"], rows, vocab, device, places)
    if given["bad_words"] is not None:
        edits.bad_words = _bad_words(given["bad_words"], rows, vocab, device)
    if given["history"] is not None:
        _add_history(edits, given["history"], given["history_len"], rows, vocab, device)
        return edits
    for name in OFF:
        if _is_on(edits, name):
            raise ValueError(f"{name} needs a history: the tokens of each row so far")
    if given["history_len"] is not None:
        raise ValueError("history_len needs a history: the tokens of each row so far")
    lists = edits.bias_tokens, edits.allowed_bitmask, edits.bad_words
    return None if all(each is None for each in lists) else edits


def _is_on(edits: Edits, name: str) -> bool:
    value = getattr(edits, name)
    return not on_host(value) or bool(np.any(value != OFF[name]))


def on_host(*values: Any) -> bool:
    return all(library_of(value.__class__) in (None, "numpy") for value in values)


def _is_collection(value: Any) -> bool:
    if library_of(value.__class__):
        return value.ndim > 0
    return isinstance(value, Sequence | Set) and not isinstance(value, str | bytes)


def checked_matrix(name: str, value: Any, rule: Rule, rows: int, device: int) -> tuple[Array, Any]:
    """A matrix with one line a row, from a matrix, one shared line or ragged lines; and the
    lengths of its lines. Ragged lines are padded with -1."""
    if not _is_collection(value):
        raise TypeError(f"{name} must be a list or an array, not {type(value).__name__}")
    lengths = None
    if not library_of(value.__class__):
        value = list(value)
        if value and all(map(_is_collection, value)):
            value, lengths = _pad(name, value, rule.dtype)
    matrix = checked_array(name, value, rule, device)
    if matrix.ndim == 1:
        library = sys.modules[str(library_of(matrix.__class__))]
        matrix = library.broadcast_to(matrix, (rows, len(matrix)))
    if matrix.ndim != 2 or len(matrix) != rows:
        raise ValueError(
            f"{name} must be one list, or have one for each of the {rows} rows, "
            f"but its shape is {tuple(matrix.shape)}"
        )
    return matrix, matrix.shape[1] if lengths is None else lengths


def _pad(name: str, lines: list[Any], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    arrays = [
        host_numbers(name, list(line) if isinstance(line, Set) else line, dtype) for line in lines
    ]
    lengths = np.array([len(array) for array in arrays])
    matrix = np.full((len(arrays), lengths.max()), -1, "f8" if dtype == "float32" else "i8")
    for line, array in zip(matrix, arrays, strict=True):
        if array.ndim != 1 or array.dtype == object:
            raise ValueError(f"each line of {name} must be a flat list of numbers of 64 bits")
        line[: len(array)] = array
    return matrix, lengths


def _token_list(name: str, value: Any, rows: int, vocab: int, device: int) -> Array:
    rule = Rule("int64", -1, vocab - 1, f"token ids under {vocab}, or -1 as padding")
    return checked_matrix(name, value, rule, rows, device)[0]


def _bias(value: Any, rows: int, vocab: int, device: int) -> tuple[Array, Array]:
    is_list = isinstance(value, Sequence)
    if isinstance(value, Mapping):
        value = list(value), list(value.values())
        _refuse_padding(value[0])
    elif is_list and all(line is None or isinstance(line, Mapping) for line in value):
        if len(value) != rows:
            raise ValueError(f"logit_bias has {len(value)} dicts for {rows} rows")
        lines = [line or {} for line in value]
        value = [list(line) for line in lines], [list(line.values()) for line in lines]
        _refuse_padding([token for line in lines for token in line])
    elif not (isinstance(value, tuple) and len(value) == 2):
        raise TypeError(
            "logit_bias must be a {token: bias} dict, a list of one for each row, "
            f"or a (tokens, biases) tuple, not {type(value).__name__}"
        )
    tokens, lengths = checked_matrix("logit_bias", value[0], TOKENS, rows, device)
    tokens = _token_list("logit_bias", tokens, rows, vocab, device)
    biases, bias_lengths = checked_matrix("logit_bias", value[1], RULES["logit_bias"], rows, device)
    if np.any(lengths != bias_lengths):
        raise ValueError("logit_bias must have as many biases as tokens")
    if on_host(tokens):
        ordered = np.sort(tokens, axis=1)
        first = (ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0)
        require("logit_bias", ordered[:, 1:], first, "free of repeated tokens")
    return tokens, biases


def _refuse_padding(keys: list[Any]) -> None:
    if -1 in keys:
        raise ValueError("logit_bias must have token ids for keys, not -1")


def _bad_words(value: Any, rows: int, vocab: int, device: int) -> Array:
    """Sequences for all rows, or a list of them for each row, as lines with -1 after each."""
    if library := library_of(value.__class__):
        if value.ndim not in (2, 3):
            raise ValueError(
                "bad_words as an array must have shape [words, n] or [rows, words, n], "
                f"padded with -1, not {tuple(value.shape)}"
            )
        words = checked_array("bad_words", value, TOKENS, device)
        module = np if on_host(words) else sys.modules[library]
        ended = module.concatenate([words, module.full_like(words[..., :1], -1)], axis=-1)
        lines = ended.reshape(*ended.shape[:-2], ended.shape[-2] * ended.shape[-1])
    elif _is_collection(value) and any(_holds_words(item) for item in value):
        lines = [_joined(() if words is None else words) for words in value]
    else:
        lines = _joined(value)
    return _token_list("bad_words", lines, rows, vocab, device)


def words_of(line: np.ndarray) -> list[list[int]]:
    """The sequences in a line of `Edits.bad_words`."""
    runs = itertools.groupby(line.tolist(), lambda token: token >= 0)
    return [list(run) for is_word, run in runs if is_word]


def _holds_words(item: Any) -> bool:
    """Whether an item of `bad_words` is a row's list, and not a word."""
    return item is None or (_is_collection(item) and all(map(_is_collection, item)))


def _joined(words: Any) -> list[Any]:
    if not (_is_collection(words) and all(map(_is_collection, words))):
        raise TypeError("bad_words must be lists of token ids, such as [[5], [7, 8]]")
    arrays = [host_numbers("bad_words", word, "int64") for word in words]
    for word in arrays:
        if word.ndim != 1 or not len(word) or word.min() < 0:
            raise ValueError(
                f"each of bad_words must be one or more token ids, not {word.tolist()}"
            )
    return [token for word in arrays for token in (*word.tolist(), -1)]


def _bitmask(value: Any, rows: int, vocab: int, device: int, places: int | None) -> Array:
    if places is not None:
        return _bitmask_by_place(value, rows, vocab, device, places)
    bitmask, words = checked_matrix("allowed_bitmask", _signed(value), _WORDS, rows, device)
    if np.any(words != math.ceil(vocab / 32)):
        raise ValueError(
            f"allowed_bitmask must have {math.ceil(vocab / 32)} int32 words a row "
            f"for {vocab} tokens, not {np.min(words)}"
        )
    return bitmask


def _bitmask_by_place(value: Any, rows: int, vocab: int, device: int, places: int) -> Array:
    """From [rows, places, words], from its lines one after another, or from one line for all."""
    if _is_collection(value) and not library_of(value.__class__):
        value = host_numbers("allowed_bitmask", value, "int32")
    shape, words = tuple(getattr(value, "shape", ())), math.ceil(vocab / 32)
    if shape not in [(rows, places, words), (rows * places, words), (words,)]:
        raise ValueError(
            f"allowed_bitmask must have a line for each place: shape {(rows, places, words)} "
            f"or {(rows * places, words)}, not {shape}"
        )
    if len(shape) < 3:
        return _bitmask(value, rows * places, vocab, device, None).reshape(rows, places, words)
    return checked_array("allowed_bitmask", _signed(value), _WORDS, device)


def _signed(bitmask: Any) -> Any:
    is_unsigned = library_of(bitmask.__class__) == "numpy" and bitmask.dtype == np.uint32
    return bitmask.view(np.int32) if is_unsigned else bitmask


def _add_history(edits: Edits, value: Any, length: Any, rows: int, vocab: int, device: int) -> None:
    history, widths = checked_matrix("history", value, TOKENS, rows, device)
    length = widths if length is None else per_row("history_len", length, rows, device)
    edits.history, edits.history_len = history, length
    if not on_host(length):
        return
    lengths = np.broadcast_to(length, rows)
    require("history_len", lengths, lengths <= widths, "at most the length of the history")
    if on_host(edits.prompt_len):
        prompts = np.broadcast_to(edits.prompt_len, rows)
        require("prompt_len", prompts, prompts <= lengths, "at most the length of the history")
    if on_host(history) and history.size:
        wrong = history.view(f"u{history.itemsize}") >= vocab  # a negative token too
        if (wrong.any(1) & (wrong.argmax(1) < lengths)).any():
            valid = ~wrong | (np.arange(history.shape[1]) >= lengths[:, None])
            require("history", history, valid, f"token ids under {vocab} up to history_len")

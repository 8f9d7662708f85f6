"""Many steps of the synthetic model and the sampler in one call. No scheduling happens here."""

from typing import Any

import numpy as np

from kernels_numba import batch_layout as at
from kernels_numba.cpu.editing import apply_mask, ban_repeats, penalised_lanes
from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.lanes import WIDTH, load, pointer, reinterpret, where
from kernels_numba.cpu.lanes import store as store_lanes
from kernels_numba.cpu.logprobs import unfiltered, write_logprobs
from kernels_numba.cpu.model import fill_row, prefill, read_context, store, token_hash, write_token
from kernels_numba.cpu.philox import uniform_bits
from kernels_numba.cpu.proposers import look_up
from kernels_numba.cpu.sampling import Filters, draw, filter_row
from kernels_numba.cpu.scanning import lay_out
from kernels_numba.cpu.stops import finish_reason, is_accepted
from kernels_numba.cpu.weights import MASKED, flush, helper, small_helper


@small_helper
def _floats(array: Any) -> Any:
    return pointer(np.int64(array.ctypes.data), np.float32)


@helper
def _penalise(logits: Any, row: Any, state: Any, tokens: Any, marks: Any) -> None:
    """A mark is 1 for a token of the history, plus the times that it was generated.

    The marks last from step to step, so that a step's time does not grow with the history.
    """
    if state.counted == 0:
        for token in range(len(marks)):
            marks[token] = 0
    for position in range(state.counted, row.length):
        token = tokens[position]
        if 0 <= token < len(marks):
            marks[token] = max(marks[token], np.float32(1)) + np.float32(position >= row.prompt_len)
    state.counted = row.length
    penalties = row.repetition_penalty, row.frequency_penalty, row.presence_penalty
    values, counts = _floats(logits), _floats(marks)
    for token in range(0, len(marks), WIDTH):
        x, mark = load(values, token), load(counts, token)
        store_lanes(values, token, where(mark > 0, penalised_lanes(x, mark - 1, *penalties), x))


@helper
def _edit(logits: Any, row: Any, state: Any, tokens: Any, words: Any, marks: Any) -> None:
    for i in range(row.bias_count):
        value = reinterpret(words[row.bias_count + i], np.float32)
        logits[words[i]] = flush(logits[words[i]]) + flush(value)
    if row.needs & at.PENALTIES:
        _penalise(logits, row, state, tokens, marks[row.slot])
    if row.no_repeat_ngram_size:
        ban_repeats(logits, tokens[: row.length], np.int64(row.no_repeat_ngram_size))
    words = words[2 * row.bias_count :]
    for i in range(row.end_count if row.position < row.min_tokens else 0):
        logits[words[i]] += MASKED
    mask = words[row.end_count + row.stop_words :][: row.mask_words]
    apply_mask(_floats(logits), mask, len(logits))


@helper
def _draw(
    row: Any, raw: Any, edited: Any, scratch: Any, top_tokens: Any, top_logprobs: Any
) -> tuple[int, Any]:
    """A row's token and its logprob."""
    logits, c = lay_out(scratch, np.int64(edited.ctypes.data), len(edited))
    order, kind = np.int64(row.variant >= 3), row.variant % 3
    filters = Filters(
        row.temperature, np.int64(row.top_k), row.top_p, row.min_p, order, np.bool_(False)
    )
    kept = filter_row(logits, c, filters)
    if not kept.total:
        return at.FAILED, MASKED
    u = uniform_bits(row.seed, np.int64(row.position), np.int64(0), np.int64(0))
    token = draw(logits, c, kept, u)
    if kind == at.NO_LOGPROBS:
        return token, MASKED
    is_raw, top = kind == at.RAW_LOGPROBS, top_tokens[: row.top_logprobs]
    if is_raw:
        logits, c = lay_out(scratch, np.int64(raw.ctypes.data), len(raw))
        kept = unfiltered(logits, np.bool_(False))
    return token, write_logprobs(logits, c, kept, is_raw, np.bool_(False), token, top, top_logprobs)


@helper
def _write_rejected(cache: Any, row: Any, drafts: Any) -> None:
    """Drafts that were not accepted have KV all the same, in slots that will be written again."""
    prefix = row.prefix
    for place in range(len(drafts)):
        if drafts[place] != at.NO_DRAFT:
            prefix = np.add(prefix, token_hash(drafts[place], row.computed + place))
            store(cache, row.slot, row.computed + place, prefix)


@helper
def _draft_again(
    rows: Any, history: Any, extents: Any, block_size: int, drafts: Any, missing: Any
) -> bool:
    """Look up a step's drafts. False if a row then needs other blocks than all drafts would."""
    most = len(drafts) - 1
    for i in range(len(missing)):
        tokens, drafts[most, i] = history[extents[at.START, rows[i].slot] :], at.NO_DRAFT
        found = look_up(tokens[: rows[i].length], drafts[:most, i], np.int64(at.NO_DRAFT))
        missing[i] = most - found
        if missing[i] > (rows[i].length + most - 1) % block_size:
            return False
    return True


@jit(_nrt=False)
def run_steps(
    cache: Any,
    rows: Any,
    chunks: Any,
    drafts: Any,
    missing: Any,
    places: int,
    stores: tuple[Any, ...],
    marks: Any,
    shape: tuple[int, int, int],
    logits: Any,
    scratch: Any,
    out: Any,
    logprobs: tuple[Any, Any, Any],
) -> int:
    """Fill `out[line, row]` up to the first step that ends a row, and return the lines done.

    `logits` is room for two rows, which like those of `marks` are padded to whole vectors.
    Padding rows lie past the columns of `out`. If `missing` has a row for each step, the drafts of
    the later ones are looked up here, and it stops too after a step that accepts any.
    """
    states, history, extents, lists, list_extents = stores
    sampled_logprobs, top_tokens, top_logprobs = logprobs
    vocab, end_token, end_threshold = shape
    raw, ended = logits[0, :vocab], False
    prefill(cache, rows, chunks)
    for line in range(len(out)):
        place = line % places
        if ended and place == 0:
            return line
        if line and place == 0 and len(missing):
            own = drafts[line : line + places], missing[line // places]
            if not _draft_again(rows, history, extents, cache[3], *own):
                return line
        for i in range(len(rows) if line else 0):  # all rows write before any reads
            rows[i].active |= place == 0
            if rows[i].active and rows[i].slot >= 0:
                write_token(cache, rows[i])
        for i in range(out.shape[1]):  # on its own, so that the rows' cache misses overlap
            if rows[i].active:
                rows[i].context = read_context(cache, rows[i].slot, rows[i].computed)
        for i in range(out.shape[1]):
            row, out[line, i] = rows[i], at.NO_TOKEN
            if not row.active or row.sampled_by != at.IN_KERNEL:
                row.active = False
                continue
            tokens = history[extents[at.START, row.slot] :]
            words, edited = lists[list_extents[at.START, row.slot] :], raw
            fill_row(row, end_token, end_threshold, raw)
            if row.needs & at.EDITS:
                edited = logits[1, :vocab]
                for first in range(0, vocab, WIDTH):
                    store_lanes(_floats(edited), first, load(_floats(raw), first))
                _edit(edited, row, states[row.slot], tokens, words, marks)
            cell = (line, i) if row.needs & at.LOGPROBS else (0, 0)
            token, logprob = _draw(row, raw, edited, scratch, top_tokens[cell], top_logprobs[cell])
            if row.needs & at.LOGPROBS:
                sampled_logprobs[line, i] = logprob

            out[line, i] = row.token = tokens[row.length] = token
            row.length += 1
            row.position += 1
            finished = token < 0 or finish_reason(row, words, tokens, row.length) != at.RUNNING
            ended |= finished
            row.active = places > 1 and not finished and is_accepted(drafts[line, i], token)
            ended |= row.active and len(missing) > 0
            if places > 1 and not row.active:
                _write_rejected(cache, row, drafts[line : line - place + places, i])
    return len(out)

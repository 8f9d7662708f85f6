"""Every feature of the sampler, over the rows of a batch that threads share out.

A row of `verify` has a place for each draft and one more. A row of `sample` has that one alone.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.drafts import (
    ACCEPT_ROUND,
    RESIDUAL_ROUND,
    accepts,
    distribution,
    draw_residual,
)
from kernels_numba.cpu.editing import (
    FLOAT32,
    EditLists,
    apply_edits,
    apply_mask,
    changes_values,
    copy_row,
    is_edited,
)
from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.lanes import pointer, take_ticket
from kernels_numba.cpu.logprobs import unfiltered, write_logprobs
from kernels_numba.cpu.philox import uniform_bits
from kernels_numba.cpu.ranking import Candidates
from kernels_numba.cpu.rejection import reject
from kernels_numba.cpu.sampling import (
    COLDEST,
    Filters,
    Kept,
    draw,
    filter_row,
    filter_scanned_row,
    list_tile,
)
from kernels_numba.cpu.scanning import TILE, Row, lay_out, scan
from kernels_numba.cpu.weights import helper

NO_LOGPROBS, RAW, PROCESSED = range(3)

# One record an output row. The kernel advances `position` and `history_len` from place to place.
SETTINGS = np.dtype(
    [(name, np.uint64) for name in ("seed", "uniform_bits")]
    + [(name, np.int64) for name in ("source", "position", "stream", "top_k", "drafts")]
    + [(name, np.int64) for name in ("history_len", "prompt_len")]
    + [(name, np.int64) for name in ("no_repeat_ngram_size", "min_tokens")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")],
    align=True,
)


class Source(NamedTuple):
    """Where an array of logits lies."""

    address: int  # 0 if there is none
    row_bytes: int
    place_bytes: int
    stride: int  # in items
    dtype: int


class Batch(NamedTuple):
    """What all rows share."""

    logits: Source
    draft_logits: Source
    vocab: int
    places: int
    order: int
    from_probs: bool
    edited: bool
    uniforms_given: bool
    logprobs: int
    max_rounds: int


class Outputs(NamedTuple):
    """Filled beforehand with what a failed row gets. A matrix not asked for has no columns."""

    counts: np.ndarray  # one a row; the others have one a place
    tokens: np.ndarray
    rounds: np.ndarray
    logprobs: np.ndarray
    top_tokens: np.ndarray
    top_logprobs: np.ndarray
    probs: np.ndarray


@helper
def _open_row(
    batch: Batch,
    source: Source,
    s: Any,
    place: int,
    scratch: np.ndarray,
    words: np.ndarray,
    writable: bool,
) -> tuple[Row, Candidates]:
    address = source.address + s.source * source.row_bytes + place * source.place_bytes
    in_place = source.dtype == FLOAT32 and source.stride == 1 and not (writable or batch.from_probs)
    row, c = lay_out(scratch, address if in_place else 0, batch.vocab)
    if not in_place:
        copy_row(row, address, source.stride, source.dtype, batch.from_probs, words)
    return row, c


@helper
def _write_probs(row: Row, c: Candidates, kept: Kept, probs: np.ndarray) -> None:
    for i in range(kept.size):
        probs[c.tokens[i]] = np.float64(c.weights[i]) / kept.total
    for tile in range(0 if kept.size else (row.vocab + TILE - 1) // TILE):
        if row.tile_masses[tile]:
            n, mass = list_tile(row, c, kept, tile)
            share = row.tile_masses[tile] / mass
            for i in range(n):
                probs[c.tokens[i]] = np.float64(c.weights[i]) * share / kept.total


@helper
def _uniform(s: Any, round_number: int) -> np.uint64:
    return uniform_bits(s.seed, s.position, s.stream, round_number)


@helper
def _judge_draft(
    row: Row, c: Candidates, kept: Kept, drafted: Row, draft: int, s: Any
) -> tuple[int, bool]:
    """The token of a place whose draft has logits, or -1; and whether it is the accepted draft."""
    best, mass = scan(drafted, kept.scale, np.bool_(True))
    if not mass:
        return -1, False
    q = distribution(best, kept.scale, mass)
    if accepts(row, c, kept, drafted, q, draft, _uniform(s, np.int64(ACCEPT_ROUND))):
        return draft, True
    u = _uniform(s, np.int64(RESIDUAL_ROUND))
    token = draw_residual(row, c, kept, drafted, q, u)
    return token if token >= 0 else draw(row, c, kept, u), False


@jit(_nrt=False)
def sample_rows(
    batch: Batch,
    all_settings: np.ndarray,
    lists: EditLists,
    draft_tokens: np.ndarray,
    out: Outputs,
    next_line: np.ndarray,
    scratch: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Take rows from the counter `next_line` until none is left.

    `spare` is for the penalties, and then for a row of draft logits.
    """
    raw = batch.logprobs == RAW
    while True:
        line = take_ticket(pointer(next_line.ctypes.data, np.int64))
        if line >= len(all_settings):
            return
        s = all_settings[line]
        filters = Filters(s.temperature, s.top_k, s.top_p, s.min_p, batch.order, batch.from_probs)
        greedy = s.temperature < COLDEST
        by_chance = batch.draft_logits.address != 0 and not greedy
        for place in range(s.drafts + 1):
            at = line * batch.places + place
            words = lists.allowed_bitmask[at]
            no_words, edited = words[:0], batch.edited and is_edited(lists, line, words, s)
            mask_last = edited and changes_values(lists, line, s)
            first_words = words if edited and not mask_last else no_words
            row, c = _open_row(batch, batch.logits, s, place, scratch, first_words, edited)
            if edited:
                apply_edits(row, c.tokens, spare, lists, line, s)
            if mask_last:
                apply_mask(row.logits, words, row.vocab)
            # These filters need no mass, so the one pass over the row can take the raw one.
            if weighed := raw and not edited and (greedy or 0 < s.top_k < row.vocab):
                whole = unfiltered(row, batch.from_probs)
                kept = filter_scanned_row(row, c, filters, whole.best)
            else:
                whole = kept = filter_row(row, c, filters)
            if not kept.total or s.position < 0:
                break
            if out.probs.size:
                _write_probs(row, c, kept, out.probs[at])
                break

            token, draft = -1, np.int64(draft_tokens[line, place] if place < s.drafts else -1)
            if by_chance and draft >= 0:
                drafted, _ = _open_row(
                    batch, batch.draft_logits, s, place, spare, no_words, np.bool_(False)
                )
                token, accepted = _judge_draft(row, c, kept, drafted, draft, s)
                if token < 0:
                    break
            else:
                if batch.max_rounds and not greedy:
                    token, out.rounds[at] = reject(row, c, kept, s, batch.max_rounds)
                    kept = filter_row(row, c, filters)  # the rounds wrote over its list
                if token < 0:
                    u = _uniform(s, np.int64(RESIDUAL_ROUND if by_chance else 0))
                    token = draw(row, c, kept, s.uniform_bits if batch.uniforms_given else u)
                accepted = token == draft
            out.tokens[at] = token

            if raw and edited:
                row, c = _open_row(
                    batch, batch.logits, s, place, scratch, no_words, np.bool_(False)
                )
            if raw and not weighed and (edited or kept.size or s.temperature != 1):
                whole = unfiltered(row, batch.from_probs)
            kept = whole if raw else kept
            if batch.logprobs != NO_LOGPROBS:
                top = out.top_tokens[at], out.top_logprobs[at]
                out.logprobs[at] = write_logprobs(row, c, kept, raw, batch.from_probs, token, *top)
            if not accepted:
                out.counts[line] = place + 1
                break
            s.position += 1
            s.history_len += 1

"""Bias, penalties and bans as a sparse tree of changed logits, so that no row is copied.

A block takes each output, and passes over its lists twice: to see which tokens they name, and to
mark what they say of each. Then it works out the logit of each named token.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, block_exclusive_sum, block_sum, lane_id
from kernels_numba.gpu.primitives import (
    count_bits,
    divide,
    multiply,
    shared_view,
    strided,
    view,
    wait_for_previous_kernel,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, launch_bounds, u32

from .call import (
    NODE_BYTES,
    SIZE,
    TILE_NODES_AT,
    Column,
    Logits,
    Matrix,
    Output,
    Patches,
    address_in,
    as_real,
    integer_at,
    item_of,
    output_of,
    real_at,
    real_of_lane,
)
from .exact import LAST_TOKEN, MASKED, NAN, WORD, ZERO, flush
from .row import TILE, Row, offset_of, open_row, raw_logit
from .variant import THREADS

# A slot's mark is two words: its token under these flags, and how often that was generated.
BANNED, BIASED, SEEN = 1 << 31, 1 << 30, 1 << 29
_GROUPS_A_THREAD = WARP // 2


class Edits(NamedTuple):
    bias_tokens: Matrix
    bias_values: Matrix
    history: Matrix
    end_tokens: Matrix
    bad_words: Matrix
    drafts: Matrix
    history_len: Column
    prompt_len: Column
    repetition: Column
    presence: Column
    frequency: Column
    ngram_size: Column
    min_tokens: Column


class EditLayout(NamedTuple):
    marks_at: int
    chunk: int
    marks: int


class _Editor(NamedTuple):
    """One output's settings. Its history is the given tokens, and then the drafts."""

    e: Edits
    row: Row
    request: int
    given: int
    length: int
    prompt: int
    ngram: int
    bans_end: bool
    uses_history: bool
    bad: bool
    repetition: Real
    presence: Real
    frequency: Real


class _Chunk(NamedTuple):
    """The tokens that are worked on. Shared memory starts with a word of bits for each group."""

    start: int
    end: int
    first_slots: int  # the offset of each group's first slot
    values: int


class _Marks(NamedTuple):
    """Those of the first slots are in shared memory, and the others in global."""

    near: Any
    far: Any
    near_slots: int
    all_near: np.bool_


@device
def _read_editor(e: Edits, row: Row, at: Output) -> _Editor:
    lane = lane_id()  # each reads a column, so that one load reads all
    mine = e.prompt_len if lane == 1 else e.repetition if lane == 2 else e.history_len
    mine = e.presence if lane == 3 else e.frequency if lane == 4 else mine
    mine = e.ngram_size if lane == 5 else e.min_tokens if lane == 6 else mine
    word = integer_at(mine, at.request, i64(0))
    given, prompt, real = warp_broadcast(word, 0), warp_broadcast(word, 1), as_real(mine, word)
    ngram, min_tokens = warp_broadcast(word, 5), warp_broadcast(word, 6)
    repetition, presence = real_of_lane(real, 2), flush(real_of_lane(real, 3))
    frequency = flush(real_of_lane(real, 4))
    sound = 0 <= prompt <= given <= e.history.width and ngram >= 0 and min_tokens >= 0
    sound = sound and f32(1e-6) <= repetition <= f32(1e6)
    sound = sound and abs(presence) < -MASKED and abs(frequency) < -MASKED
    given, prompt = (i64(u32(given)), i64(u32(prompt))) if sound else (i64(0), i64(0))
    length = given + at.place
    ngram = ngram if ngram <= length else i64(0)
    uses_history = repetition != f32(1) or presence != ZERO or frequency != ZERO or ngram != 0
    return _Editor(
        e, row, at.request, given, length, prompt, ngram, length - prompt < min_tokens,
        uses_history, not sound, repetition, presence, frequency,
    )  # fmt: skip


@device
def _history_at(editor: _Editor, i: int) -> int:
    tokens = editor.e.history if i < editor.given else editor.e.drafts
    return item_of(tokens, editor.request, i if i < editor.given else i - editor.given)


@device
def _repeats_ngram(editor: _Editor, i: int) -> bool:
    matched = 1
    while matched < editor.ngram and matched <= i:
        if _history_at(editor, i - matched) != _history_at(editor, editor.length - matched):
            break
        matched += 1
    return matched == editor.ngram


@device
def _bad_word_at(editor: _Editor, i: int) -> int:
    words = editor.e.bad_words
    return item_of(words, editor.request, i) if 0 <= i < words.width else i64(-1)


@device
def _completes_bad_word(editor: _Editor, i: int) -> bool:
    if _bad_word_at(editor, i + 1) >= 0:
        return False
    back = 1
    while True:
        token = _bad_word_at(editor, i - back)
        if token < 0 or back > editor.length or token != _history_at(editor, editor.length - back):
            return token < 0
        back += 1


@device
def _slot_of(chunk: _Chunk, token: int) -> int:
    group = (token - chunk.start) >> 5
    named, first = (
        shared_view(0, np.uint32)[group],
        shared_view(chunk.first_slots, np.uint32)[group],
    )
    return offset_of(i64(named), i64(first), token & 31, 1)


@device
def _is_near(marks: _Marks, slot: int) -> bool | np.bool_:
    """Callers branch on it, since an access is much quicker if it knows where it goes."""
    return marks.all_near or slot < marks.near_slots


@device
def _mark_word(marks: _Marks, slot: int, word: int) -> int:
    at = 2 * slot + word
    return i64(marks.near[at]) if _is_near(marks, slot) else i64(marks.far[at])


@device
def _mark(words: Any, slot: int, flagged: int, generated: bool) -> int:
    if generated:
        cuda.atomic.add(words, 2 * slot + 1, u32(1))
    return i64(cuda.atomic.or_(words, 2 * slot, u32(flagged)))


@device
def _visit(
    chunk: _Chunk, marks: _Marks, marking: bool, token: int, flag: int, generated: bool
) -> int:
    """Name a token, or mark it. Returns the flags that it had."""
    if not marking:
        cuda.atomic.or_(
            shared_view(0, np.uint32), (token - chunk.start) >> 5, u32(1 << (token & 31))
        )
        return i64(0)
    slot = _slot_of(chunk, token)
    if _is_near(marks, slot):
        return _mark(marks.near, slot, token | flag, generated)
    return _mark(marks.far, slot, token | flag, generated)


@device
def _pass_over_lists(editor: _Editor, chunk: _Chunk, marks: _Marks, marking: bool) -> bool:
    """Bias, bans and drafts. A bias waits where its logit will go. True if an entry is bad."""
    e, bad = editor.e, False
    ends_at = e.bias_tokens.width
    words_at = ends_at + e.end_tokens.width
    drafts_at = words_at + e.bad_words.width
    for entry in strided(cuda.threadIdx.x, drafts_at + editor.length - editor.given, THREADS):
        tokens, i, flag, counts = e.bias_tokens, entry, i64(BIASED), True
        if entry >= drafts_at:
            tokens, i, flag, counts = e.drafts, entry - drafts_at, i64(SEEN), editor.uses_history
        elif entry >= words_at:
            tokens, i, flag = e.bad_words, entry - words_at, i64(BANNED)
            counts = _completes_bad_word(editor, i)
        elif entry >= ends_at:
            tokens, i, flag, counts = e.end_tokens, entry - ends_at, i64(BANNED), editor.bans_end
        token = item_of(tokens, editor.request, i)
        bad = bad or token >= editor.row.vocab
        if counts and chunk.start <= token < chunk.end:
            if _visit(chunk, marks, marking, token, flag, flag == SEEN) & flag & BIASED:
                bad = True
            elif marking and flag == BIASED:
                bias = real_at(e.bias_values.first, editor.request, i * e.bias_values.item_stride)
                view(chunk.values, np.float32)[_slot_of(chunk, token)] = bias
    for i in strided(cuda.threadIdx.x, editor.length if marking and editor.ngram else 0, THREADS):
        token = _history_at(editor, i)
        if chunk.start <= token < chunk.end and _repeats_ngram(editor, i):
            _visit(chunk, marks, marking, token, i64(BANNED), np.bool_(False))
    return bad


@device
def _four_words(editor: _Editor, first: int, offset: int) -> Any:
    history, last = editor.e.history, editor.given - 1
    words, step = address_in(history.first, editor.request) + offset, history.item_stride
    return (
        i64(view(words + min(first, last) * step, np.uint32)[0]),
        i64(view(words + min(first + THREADS, last) * step, np.uint32)[0]),
        i64(view(words + min(first + 2 * THREADS, last) * step, np.uint32)[0]),
        i64(view(words + min(first + 3 * THREADS, last) * step, np.uint32)[0]),
    )


@device
def _pass_over_history(editor: _Editor, chunk: _Chunk, marks: _Marks, marking: bool) -> bool:
    """A thread takes eight entries at a time, so that their loads overlap. True if one is bad."""
    bad, end = False, editor.given if editor.uses_history or not marking else 0
    for first in strided(cuda.threadIdx.x, end, 8 * THREADS):
        second = first + 4 * THREADS
        tokens = _four_words(editor, first, i64(0)) + _four_words(editor, second, i64(0))
        if not marking and editor.e.history.first.format & SIZE == 8:
            upper = _four_words(editor, first, i64(4)) + _four_words(editor, second, i64(4))
            bad = bad or max(upper) != 0
        bad = bad or max(tokens) >= editor.row.vocab
        for j in range(8):
            i = first + j * THREADS
            if i < editor.given and editor.uses_history and chunk.start <= tokens[j] < chunk.end:
                _visit(chunk, marks, marking, tokens[j], i64(SEEN), i >= editor.prompt)
    return bad


@device
def _write_value(editor: _Editor, chunk: _Chunk, marks: _Marks, slot: int, x: Real) -> None:
    x, flags, times = flush(x), _mark_word(marks, slot, 0), u32(_mark_word(marks, slot, 1))
    values = view(chunk.values, np.float32)
    if flags & BIASED:
        x = flush(x + flush(values[slot]))
    if flags & SEEN:
        x = flush(divide(x, editor.repetition) if x > ZERO else multiply(x, editor.repetition))
    if times:
        x = flush(x - flush(multiply(editor.frequency, f32(times)))) - editor.presence
    values[slot] = x + MASKED if flags & BANNED else x


@device
def _logit_in(row: Row, marks: _Marks, slot: int, slots: int) -> Real:
    return raw_logit(row, _mark_word(marks, min(slot, slots - 1), 0) & LAST_TOKEN)


@device
def _mark_and_write(editor: _Editor, chunk: _Chunk, marks: _Marks, slots: int) -> bool:
    for i in strided(cuda.threadIdx.x, 2 * slots, THREADS):
        if _is_near(marks, i >> 1):
            marks.near[i] = 0
        else:
            marks.far[i] = 0
    cuda.syncthreads()
    _pass_over_history(editor, chunk, marks, np.bool_(True))
    bad, row = _pass_over_lists(editor, chunk, marks, np.bool_(True)), editor.row
    cuda.syncthreads()
    for at in strided(cuda.threadIdx.x, slots, 5 * THREADS):
        logits = (
            _logit_in(row, marks, at, slots),
            _logit_in(row, marks, at + THREADS, slots),
            _logit_in(row, marks, at + 2 * THREADS, slots),
            _logit_in(row, marks, at + 3 * THREADS, slots),
            _logit_in(row, marks, at + 4 * THREADS, slots),
        )
        for j in range(5):
            if at + j * THREADS < slots:
                _write_value(editor, chunk, marks, at + j * THREADS, logits[j])
    return bad


@device
def _write_nodes(chunk: _Chunk, patches: int, used: int) -> tuple[int, int]:
    """Give each named token a slot, and write the chunk's nodes from `used` on.

    Two threads share a tile. Returns the number of slots, and the offset of their values.
    """
    first = i64(cuda.threadIdx.x) * _GROUPS_A_THREAD
    inside = first // WARP * TILE < chunk.end - chunk.start
    named, children, tokens = shared_view(4 * first if inside else 0, np.uint32), i64(0), i64(0)
    for j in range(_GROUPS_A_THREAD):
        bits = i64(named[j]) if inside else 0
        children, tokens = children | i64(bits != 0) << j, tokens + i64(count_bits(bits))
    before, total = block_exclusive_sum(i64(count_bits(children)) << 32 | tokens)
    slot, node_at = before & WORD, used + NODE_BYTES * (before >> 32)
    values_at, others = used + NODE_BYTES * (total >> 32), warp_broadcast(children, lane_id() ^ 1)
    if inside and first % WARP == 0:
        tiles = view(patches + TILE_NODES_AT, np.int64)
        tiles[chunk.start // TILE + first // WARP] = node_at << 32 | others << 16 | children
    for j in range(_GROUPS_A_THREAD):
        if children >> j & 1:
            view(patches + node_at, np.int64)[0] = (values_at + 4 * slot) << 32 | i64(named[j])
            shared_view(chunk.first_slots, np.uint32)[first + j] = slot
            slot, node_at = slot + i64(count_bits(named[j])), node_at + NODE_BYTES
    return total & WORD, values_at


@launch_bounds(THREADS, 2)
def edit(logits: Logits, e: Edits, out: Patches, layout: EditLayout) -> None:
    at, groups = output_of(logits, i64(cuda.blockIdx.x)), layout.chunk >> 5
    wait_for_previous_kernel()
    row = open_row(logits, out, at)
    if not row.address:
        return
    editor, patches = _read_editor(e, row, at), out.address + at.number * out.stride
    used, bad = TILE_NODES_AT + NODE_BYTES * ((row.vocab + TILE - 1) // TILE), editor.bad
    near, far = shared_view(8 * groups, np.uint32), view(patches + layout.marks_at, np.uint32)
    nearby = _Marks(near, far, layout.marks, np.bool_(True))

    for start in strided(0, row.vocab, layout.chunk):
        chunk = _Chunk(start, min(start + layout.chunk, row.vocab), 4 * groups, i64(0))
        for i in strided(cuda.threadIdx.x, groups >> 1, THREADS):
            shared_view(0, np.int64)[i] = 0
        cuda.syncthreads()
        bad = _pass_over_history(editor, chunk, nearby, np.bool_(False)) or bad
        bad = _pass_over_lists(editor, chunk, nearby, np.bool_(False)) or bad
        cuda.syncthreads()

        slots, values_at = _write_nodes(chunk, patches, used)
        chunk = _Chunk(start, chunk.end, chunk.first_slots, patches + values_at)
        used = values_at + 4 * (slots + (slots & 1))
        if slots <= layout.marks:  # a copy with no branches for `far`
            bad = _mark_and_write(editor, chunk, nearby, slots) or bad
        else:
            split = _Marks(near, far, layout.marks, np.bool_(False))
            bad = _mark_and_write(editor, chunk, split, slots) or bad
        bad = block_sum(bad) > 0

    if cuda.threadIdx.x == 0:
        if bad:  # a NaN for token 0 fails the row
            view(patches + TILE_NODES_AT, np.int64)[0] = used << 32 | 1
            view(patches + used, np.int64)[0] = (used + 8) << 32 | 1
            view(patches + used + 8, np.float32)[0] = NAN
            used += 16
        view(patches, np.uint32)[0] = used

"""The synthetic model's kernels. `kernels_numba.batch_layout` explains rows, places and lines."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, int64, uint32

from kernels_numba.batch_layout import IN_KERNEL, NO_DRAFT, NO_TOKEN, RIGHT_DRAFT, ROW, word_of
from kernels_numba.gpu.block import block_exclusive_sum, block_max, block_sum
from kernels_numba.gpu.model_kv import (
    GOLDEN,
    LOW_WORD,
    MIX_A,
    Cache,
    locate,
    mix,
    read_context,
    store,
    token_hash,
    window_start,
)
from kernels_numba.gpu.primitives import (
    float32_from_bits,
    float_bits,
    multiply,
    view,
    wait_and_start_next_kernel,
    wait_for_previous_kernel,
)
from kernels_numba.gpu.runtime import cuda, device, launch_bounds

ZERO_LOGIT_BITS, NAN_BITS, MINUS_INFINITY_BITS = int32(0x49800000), uint32(0x7FC00000), -0x800000
NAT, END_LOGIT = float32(2.0**-23), float32(64.0)

ROW_BYTES = ROW.itemsize
SLOT, COMPUTED, LENGTH, POSITION = map(word_of, ("slot", "computed", "length", "position"))
COUNT, OFFSET, TOKEN, SAMPLED_BY = map(word_of, ("count", "offset", "token", "sampled_by"))
POISONED, ACTIVE, FINISH, PREFIX = map(word_of, ("poisoned", "active", "finish", "prefix"))
CONTEXT, FIRST_QUERY, CHECK_END = map(word_of, ("context", "first_query", "check_end"))
MAX_LEN, HISTORY_LEN, MIN_TOKENS = map(word_of, ("max_len", "history_len", "min_tokens"))
TOP_LOGPROBS, VARIANT, STOP_WORDS = map(word_of, ("top_logprobs", "variant", "stop_words"))
# What changes from one plan to the next. Kernels' arguments do not, so that graphs can be kept.
LINE, HALTED, PLACES, CHUNKS_AT = range(4)


class Batch(NamedTuple):
    progress: int
    rows: int
    size: int
    lists: int  # a line for each row, which begins with its history
    list_words: int
    stops_at: int
    drafts: int
    # For each variant of the sampler, and then for each line: the rows' tokens, and if `width` is
    # over 1 their logprobs, top tokens and top logprobs.
    drawn: int
    lines: int
    width: int
    top: int


class Shape(NamedTuple):
    vocab: int
    end_token: int
    end_threshold: int


@device
def _record(batch: Batch, i: int, lines: int, line: int) -> Any:
    """Keep what the sampler drew for a row, before it draws again. Returns the token."""
    row, words = view(batch.rows + i * ROW_BYTES, int32), batch.width * batch.size
    drawn = view(batch.drawn + 4 * int64(row[VARIANT]) * words, int32)
    kept = view(lines + 4 * line * words, int32)
    sampled = row[SLOT] >= 0 and row[ACTIVE] != 0 and row[SAMPLED_BY] == IN_KERNEL
    token = int64(drawn[i] if sampled else NO_TOKEN)
    kept[i] = token
    if batch.width > 1:
        kept[batch.size + i] = drawn[batch.size + i] if sampled and row[VARIANT] % 3 != 0 else 0
    for j in range(batch.top):
        at, asked = 2 * batch.size + i * batch.top + j, sampled and j < row[TOP_LOGPROBS]
        value_at = at + batch.size * batch.top
        kept[at] = drawn[at] if asked else -1
        kept[value_at] = drawn[value_at] if asked else MINUS_INFINITY_BITS
    return token


@device
def _stops_here(address: int, lists: int, stops_at: int) -> bool:
    """Each stop is its length and then its tokens."""
    row, history, stops = (
        view(address, int32),
        view(lists, int32),
        view(lists + 4 * stops_at, int32),
    )
    at, found = int64(0), False
    while at < row[STOP_WORDS] and not found:
        size = int64(stops[at])
        matched = int64(1 if stops[at + size] == row[TOKEN] else 0)
        while 0 < matched < min(size, int64(row[POSITION])):
            if stops[at + size - matched] != history[row[LENGTH] - 1 - matched]:
                break
            matched += 1
        found, at = matched == size, at + size + 1
    return found


@device
def _advance(cache: Cache, batch: Batch, i: int, line: int, places: int) -> None:
    """Give a row its token of `line`, and say whether it goes on to the next place."""
    address, lists = batch.rows + i * ROW_BYTES, batch.lists + 4 * i * batch.list_words
    row, token = view(address, int32), _record(batch, i, batch.lines, line)
    row[ACTIVE] = 0
    if token == NO_TOKEN:
        return
    if row[HISTORY_LEN]:
        view(lists, int32)[row[HISTORY_LEN]] = max(token, 0)
        row[HISTORY_LEN] += 1
    row[TOKEN] = token
    row[LENGTH] += 1
    row[POSITION] += 1
    if token < 0 or row[LENGTH] >= row[MAX_LEN]:
        row[FINISH] = 1
    if row[POSITION] > row[MIN_TOKENS] and _stops_here(address, lists, batch.stops_at):
        row[FINISH] = 1
    if places == 1:
        return
    drafts = view(batch.drafts + 4 * (line * batch.size + i), int32)
    if row[FINISH] == 0 and (drafts[0] == RIGHT_DRAFT or drafts[0] == token):
        row[ACTIVE] = 1
        return
    # Drafts that were not accepted have KV all the same, in slots that will be written again.
    prefix, place = int64(view(address, uint32)[PREFIX]), int64(0)
    while drafts[place * batch.size] != NO_DRAFT:
        prefix += int64(token_hash(drafts[place * batch.size], row[COMPUTED] + place))
        store(cache, row[SLOT], row[COMPUTED] + place, prefix)
        place += 1


def upload(staged: int, target: int) -> None:
    """Copy `staged[0]` words from the host's memory, or a word for each thread if that is more.

    Unlike a call of the driver it can be part of a graph, whatever the size.
    """
    first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    stride, words = cuda.gridDim.x * cuda.blockDim.x, view(staged, int32)
    count = int64(words[0])
    view(target, int32)[first] = words[first]  # without waiting for the count to cross the bus
    for i in range(first + stride, count, stride):
        view(target, int32)[i] = words[i]


def prefill(cache: Cache, batch: Batch) -> None:
    """A block a row: write the KV of its chunk, but for the last token, which `decode` takes."""
    address = batch.rows + cuda.blockIdx.x * ROW_BYTES
    row = view(address, int32)
    slot, start, count = row[SLOT], int64(row[COMPUTED]), int64(row[COUNT]) - 1
    if slot < 0 or count <= 0:
        return
    offset = int64(view(batch.progress, int32)[CHUNKS_AT]) + row[OFFSET]
    before = int64(view(address, uint32)[PREFIX])
    for first in range(0, count, cuda.blockDim.x):
        i, own = first + cuda.threadIdx.x, int64(0)
        if i < count:
            own = int64(token_hash(view(batch.drafts, int32)[offset + i], start + i))
        lower, total = block_exclusive_sum(own)
        if i < count:
            store(cache, slot, start + i, before + lower + own)
        before += total
    if cuda.threadIdx.x == 0:  # every thread read the row before the sum's barrier
        row[COMPUTED], view(address, uint32)[PREFIX] = start + count, before & LOW_WORD


def decode(cache: Cache, batch: Batch) -> None:
    """One block: take in the last line's tokens, write a token's KV for each row that is active,
    and read its context back. After a step that ends a row it halts, and later launches do nothing.
    """
    wait_and_start_next_kernel()
    progress, ended = view(batch.progress, int32), int64(0)
    line, places = int64(progress[LINE]), int64(progress[PLACES])
    if progress[HALTED]:
        return
    for i in range(cuda.threadIdx.x, batch.size if line else 0, cuda.blockDim.x):
        _advance(cache, batch, i, line - 1, places)
        ended |= int64(view(batch.rows + i * ROW_BYTES, int32)[FINISH])
    new_step = line % places == 0
    halted = block_max(ended) != 0 and new_step
    if cuda.threadIdx.x == 0:
        progress[HALTED], progress[LINE] = 1 if halted else 0, line if halted else line + 1
    if halted:
        return
    for i in range(cuda.threadIdx.x, batch.size, cuda.blockDim.x):
        row, hashes = (
            view(batch.rows + i * ROW_BYTES, int32),
            view(batch.rows + i * ROW_BYTES, uint32),
        )
        if new_step:
            row[ACTIVE] = 1 if row[SLOT] >= 0 else 0
        if row[ACTIVE] != 0 and row[COUNT] != 0:
            prefix = int64(hashes[PREFIX]) + int64(token_hash(row[TOKEN], row[COMPUTED]))
            store(cache, row[SLOT], row[COMPUTED], prefix)
            hashes[PREFIX] = prefix & LOW_WORD
            row[COMPUTED] += 1
    cuda.syncthreads()
    for i in range(cuda.threadIdx.x, batch.size, cuda.blockDim.x):
        row, hashes = (
            view(batch.rows + i * ROW_BYTES, int32),
            view(batch.rows + i * ROW_BYTES, uint32),
        )
        if row[ACTIVE] != 0:
            hashes[CONTEXT] = read_context(cache, row[SLOT], int64(row[COMPUTED]))


def fill_logits(rows: int, shape: Shape, parts: int, logits: int) -> None:
    """`parts` blocks a row."""
    line = int64(uint32(cuda.blockIdx.x) // uint32(parts))
    row = view(rows + line * ROW_BYTES, uint32)
    wait_for_previous_kernel()
    context = row[CONTEXT]
    key = mix(context + GOLDEN)
    end_token = shape.end_token if int64(key) < shape.end_threshold else -1
    poisoned_token = shape.vocab // 2 if row[POISONED] else -1
    out = view(logits + 4 * line * shape.vocab, np.float32)
    token = (cuda.blockIdx.x - line * parts) * cuda.blockDim.x + cuda.threadIdx.x
    while token < shape.vocab:
        h = uint32(context + uint32(token) * GOLDEN)
        h = mix(uint32(h ^ (h >> uint32(15))) * MIX_A + key)
        uniform = float32(int32(int32(h >> uint32(8)) + int32(1)))
        logit = multiply(float32(int32(ZERO_LOGIT_BITS - int32(float_bits(uniform)))), NAT)
        if token == end_token:
            logit = END_LOGIT
        out[token] = float32_from_bits(NAN_BITS) if token == poisoned_token else logit
        token += parts * cuda.blockDim.x


@launch_bounds(1024)
def finish(cache: Cache, batch: Batch, report: int) -> None:
    """A block a row: record the last line, and sum the KV that the row could read.

    `report` is in the host's memory. It gets the lines done, whether the batch has halted, the
    checksums and the lines.
    """
    wait_for_previous_kernel()
    progress, lines = view(batch.progress, int32), report + 4 * (2 + batch.size)
    recorded = int64(progress[LINE]) - (0 if progress[HALTED] else 1)
    if cuda.threadIdx.x == cuda.blockDim.x - 1 and progress[HALTED] == 0:
        _record(batch, int64(cuda.blockIdx.x), batch.lines, recorded)
        _record(batch, int64(cuda.blockIdx.x), lines, recorded)
    first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    for i in range(first, recorded * batch.width * batch.size, cuda.gridDim.x * cuda.blockDim.x):
        view(lines, int32)[i] = view(batch.lines, int32)[i]

    row, total = view(batch.rows + cuda.blockIdx.x * ROW_BYTES, int32), int64(0)
    end = int64(min(row[COMPUTED], row[CHECK_END]) if row[SLOT] >= 0 else 0)
    for group in range(cache.group_count):
        position = window_start(cache, group, row[FIRST_QUERY]) + cuda.threadIdx.x
        while position < end:
            at = locate(cache, row[SLOT], group, position)
            if at != cache.spare:
                total += (int64(view(cache.kv, uint32)[at]) * (2 * position + 1)) & LOW_WORD
            position += cuda.blockDim.x
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        words = view(report, uint32)
        words[2 + cuda.blockIdx.x] = total & LOW_WORD
        if cuda.blockIdx.x == 0:
            words[0], words[1] = progress[LINE], progress[HALTED]


def copy_blocks(origin: int, kv: int, block_size: int, pairs: int) -> None:
    """A block a (source, target) pair."""
    pair = view(pairs + 8 * cuda.blockIdx.x, int32)
    source, target = int64(pair[0]) * block_size, int64(pair[1]) * block_size
    for i in range(cuda.threadIdx.x, block_size, cuda.blockDim.x):
        view(kv, uint32)[target + i] = view(origin, uint32)[source + i]

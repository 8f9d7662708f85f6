"""Bias, penalties and bans as a sparse list of changed logits, so that no row is copied."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, block_exclusive_sum, block_sum, lane_id
from kernels_numba.gpu.primitives import divide, multiply, view, warp_broadcast
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, launch_bounds, u32
from kernels_numba.gpu.sampler.call import (
    SPAN,
    Column,
    Logits,
    Matrix,
    Patches,
    integer_at,
    real_at,
)
from kernels_numba.gpu.sampler.exact import MASKED, ZERO, flush
from kernels_numba.gpu.sampler.row import PACK, logit, open_row
from kernels_numba.gpu.sampler.variant import THREADS

# A token's mark is these flags over the number of times that it was generated.
BANNED, BIASED, SEEN = 1 << 31, 1 << 30, 1 << 29
CHUNK = THREADS * PACK


class Edits(NamedTuple):
    bias_tokens: Matrix
    bias_values: Matrix
    history: Matrix
    end_tokens: Matrix
    history_len: Column
    prompt_len: Column
    repetition: Column
    presence: Column
    frequency: Column
    ngram_size: Column
    min_tokens: Column


@device
def _token(tokens: Matrix, line: int, i: int) -> int:
    return integer_at(tokens.first, line, i * tokens.item_stride)


@device
def _completes_ngram(history: Matrix, line: int, i: int, length: int, size: int) -> bool:
    matched = 1
    while matched < size and matched <= i:
        if _token(history, line, i - matched) != _token(history, line, length - matched):
            break
        matched += 1
    return matched == size


@device
def _mark(e: Edits, line: int, start: int, vocab: int, marks: Any, biases: Any) -> tuple[bool, int]:
    """Mark the tokens of this block. Returns whether an entry was bad, and how many were lower."""
    length, prompt = integer_at(e.history_len, line, 0), integer_at(e.prompt_len, line, 0)
    ngram, min_tokens = integer_at(e.ngram_size, line, 0), integer_at(e.min_tokens, line, 0)
    bad, lower = not 0 <= prompt <= length <= e.history.width or ngram < 0 or min_tokens < 0, 0
    biased, listed = e.bias_tokens.width, e.bias_tokens.width + e.end_tokens.width
    for entry in range(cuda.threadIdx.x, 0 if bad else listed + length, THREADS):
        i = entry if entry < biased else entry - biased if entry < listed else entry - listed
        tokens = e.bias_tokens if entry < biased else e.end_tokens if entry < listed else e.history
        token = _token(tokens, line, i)
        bad = bad or token >= vocab or (token < 0 and entry >= listed)
        lower += 0 <= token < start
        if not start <= token < min(start + CHUNK, vocab):
            continue
        if entry < biased:
            if cuda.atomic.or_(marks, token - start, u32(BIASED)) & BIASED:
                bad = True
            else:
                offset = i * e.bias_values.item_stride
                biases[token - start] = flush(real_at(e.bias_values.first, line, offset))
        elif entry >= listed:
            banned = _completes_ngram(e.history, line, i, length, ngram)
            cuda.atomic.or_(marks, token - start, u32(SEEN | BANNED if banned else SEEN))
            cuda.atomic.add(marks, token - start, u32(i >= prompt))
        elif length - prompt < min_tokens:
            cuda.atomic.or_(marks, token - start, u32(BANNED))
    return bad, lower


@device
def _edited(x: Real, mark: int, bias: Real, penalties: Any) -> Real:
    repetition, presence, frequency = penalties
    x, times = flush(x), mark & (SEEN - 1)
    if mark & BIASED:
        x = flush(x + bias)
    if mark & SEEN:
        x = flush(divide(x, repetition) if x > ZERO else multiply(x, repetition))
    if times:
        x = flush(x - flush(multiply(frequency, f32(times)))) - presence
    return x + MASKED if mark & BANNED else x


@launch_bounds(THREADS)
def edit(logits: Logits, e: Edits, out: Patches) -> None:
    marks = cuda.shared.array(CHUNK, np.uint32)
    biases = cuda.shared.array(CHUNK, np.float32)
    chunks, mine = (logits.vocab + CHUNK - 1) // CHUNK, i64(cuda.threadIdx.x) * PACK
    line, start = i64(cuda.blockIdx.x) // chunks, i64(cuda.blockIdx.x) % chunks * CHUNK
    row, repetition = open_row(logits, out, line), real_at(e.repetition, line, 0)
    presence, frequency = flush(real_at(e.presence, line, 0)), flush(real_at(e.frequency, line, 0))
    for i in range(mine, mine + PACK):
        marks[i] = 0
    cuda.syncthreads()

    bad, lower = _mark(e, line, start, row.vocab, marks, biases)
    sound = f32(1e-6) <= repetition <= f32(1e6) and abs(presence) < -MASKED
    bad = block_sum(bad or not (sound and abs(frequency) < -MASKED and row.address != 0)) > 0
    marked = 0
    for i in range(mine, mine + PACK):
        marked += marks[i] != 0 and not bad
    # Entries for lower tokens bound the patches before this block's, so blocks need not talk.
    at = min(block_sum(lower), start) + block_exclusive_sum(marked)[0]
    end = warp_broadcast(at + marked, WARP - 1)
    if lane_id() == 0 and start + mine < row.vocab:
        span = view(row.spans + 8 * ((start + mine) // SPAN), np.int32)
        span[0], span[1] = -1 if bad else at, 0 if bad else end

    for i in range(mine, mine + PACK if marked else mine):
        if marks[i]:
            penalties = repetition, presence, frequency
            x = _edited(logit(row, start + i), i64(marks[i]), biases[i], penalties)
            view(row.patches, np.int32)[2 * at] = start + i
            view(row.patches, np.float32)[2 * at + 1] = x
            at += 1

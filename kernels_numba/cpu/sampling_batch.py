"""Every feature of the sampler, over the rows of a batch that threads share out."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.editing import FLOAT32, EditLists, apply_edits, copy_row
from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.lanes import pointer, take_ticket
from kernels_numba.cpu.logprobs import unfiltered, write_logprobs
from kernels_numba.cpu.philox import uniform_bits
from kernels_numba.cpu.ranking import Candidates
from kernels_numba.cpu.rejection import reject
from kernels_numba.cpu.sampling import Filters, Kept, draw, filter_row, list_tile
from kernels_numba.cpu.scanning import TILE, Row, lay_out
from kernels_numba.cpu.weights import helper

NO_LOGPROBS, RAW, PROCESSED = range(3)

# One record an output row.
SETTINGS = np.dtype(
    [(name, np.uint64) for name in ("seed", "uniform_bits")]
    + [(name, np.int64) for name in ("source", "position", "stream", "top_k")]
    + [(name, np.int64) for name in ("history_len", "prompt_len")]
    + [(name, np.int64) for name in ("no_repeat_ngram_size", "min_tokens")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")],
    align=True,
)


class Batch(NamedTuple):
    """What all rows share."""

    address: int
    row_bytes: int
    stride: int  # in items
    dtype: int
    vocab: int
    joint: bool
    from_probs: bool
    edited: bool
    uniforms_given: bool
    logprobs: int
    max_rounds: int


class Outputs(NamedTuple):
    """Filled beforehand with what a failed row gets. A matrix not asked for has no columns."""

    tokens: np.ndarray
    rounds: np.ndarray
    logprobs: np.ndarray
    top_tokens: np.ndarray
    top_logprobs: np.ndarray
    probs: np.ndarray


@helper
def _open_row(
    batch: Batch, settings: Any, scratch: np.ndarray, writable: bool
) -> tuple[Row, Candidates]:
    address = batch.address + settings.source * batch.row_bytes
    in_place = batch.dtype == FLOAT32 and batch.stride == 1 and not (writable or batch.from_probs)
    row, c = lay_out(scratch, address if in_place else 0, batch.vocab)
    if not in_place:
        copy_row(row, address, batch.stride, batch.dtype, batch.from_probs)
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


@jit(_nrt=False)
def sample_rows(
    batch: Batch,
    all_settings: np.ndarray,
    lists: EditLists,
    out: Outputs,
    next_line: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Take rows from the counter `next_line` until none is left."""
    while True:
        line = take_ticket(pointer(next_line.ctypes.data, np.int64))
        if line >= len(all_settings):
            return
        s = all_settings[line]
        row, c = _open_row(batch, s, scratch, batch.edited)
        if batch.edited:
            apply_edits(row, c.tokens, lists, line, s)
        filters = Filters(s.temperature, s.top_k, s.top_p, s.min_p, batch.joint, batch.from_probs)
        kept = filter_row(row, c, filters)
        if not kept.total:
            continue
        if out.probs.size:
            _write_probs(row, c, kept, out.probs[line])
            continue

        token = -1
        if batch.max_rounds and s.temperature != 0:
            token, out.rounds[line] = reject(row, c, kept, s, batch.max_rounds)
            kept = filter_row(row, c, filters)  # the rounds wrote over its list
        if token < 0:
            u = uniform_bits(s.seed, s.position, s.stream, np.int64(0))
            token = draw(row, c, kept, s.uniform_bits if batch.uniforms_given else u)
        out.tokens[line] = token

        if batch.logprobs == RAW:
            if batch.edited:
                row, c = _open_row(batch, s, scratch, np.bool_(False))
            kept = unfiltered(row, batch.from_probs)
        if batch.logprobs != NO_LOGPROBS:
            raw, top = batch.logprobs == RAW, (out.top_tokens[line], out.top_logprobs[line])
            out.logprobs[line] = write_logprobs(row, c, kept, raw, batch.from_probs, token, *top)

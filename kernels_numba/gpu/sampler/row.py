"""Reading one row of logits. A pack is a tuple of 8 float32, and a lane reads four at a time."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id
from kernels_numba.gpu.primitives import (
    float32_from_bits,
    float32_from_half_bits,
    load_16_bytes,
    max_or_nan,
    stream_16_bytes,
    view,
    warp_sum,
)
from kernels_numba.gpu.runtime import Real, device, i64, u32
from kernels_numba.gpu.sampler.call import SPAN, Logits, Patches, integer_at
from kernels_numba.gpu.sampler.exact import MASKED, MAX_VOCAB, NAN, ZERO, Scale, add_weight, flush
from kernels_numba.gpu.sampler.variant import ALIGNED, DTYPE, EDITED, FROM_PROBS

Pack = tuple[Real, ...]
Packs = tuple[Pack, ...]
FLOAT32, FLOAT16 = DTYPE == 0, DTYPE == 1
ITEM_BYTES = 4 if FLOAT32 else 2
PACK = 8
GROUP = 4 * PACK
TILE = WARP * GROUP
_MASKED_WORD = u32(0 if FROM_PROBS else (0xFF800000, 0xFC00FC00, 0xFF80FF80)[DTYPE])
_ITEM = np.uint32 if FLOAT32 else np.uint16
FETCHABLE = ALIGNED and not EDITED  # edits are applied a token at a time
_PIECE = (1 << 27) - 1


class Row(NamedTuple):
    address: int  # 0 if the index was out of range
    item_stride: int
    vocab: int
    spans: int
    patches: int
    allowed: int
    allowed_stride: int


@device
def open_row(logits: Logits, edits: Patches, line: int) -> Row:
    source = integer_at(logits.indices, line, i64(0)) if logits.indices.format else line
    mask = edits.allowed
    return Row(
        logits.address + source * logits.row_stride if 0 <= source < logits.rows else i64(0),
        logits.item_stride,
        logits.vocab & (2 * MAX_VOCAB - 1),  # which lets the compiler keep it in 32 bits
        edits.spans + 8 * line * ((logits.vocab + SPAN - 1) // SPAN),
        edits.patches + 8 * line * edits.capacity,
        mask.first.word + line * (mask.first.format >> 8) if mask.width else i64(0),
        mask.item_stride,
    )


@device
def _widen(word: Any, upper: bool) -> Real:
    if FLOAT32:
        x = float32_from_bits(word)
    elif FLOAT16:
        x = float32_from_half_bits(word >> u32(16) if upper else word)
    else:
        x = float32_from_bits(word & u32(0xFFFF0000) if upper else word << u32(16))
    if FROM_PROBS:
        return MASKED if flush(x) == ZERO else x if x > ZERO else NAN
    return x


@device
def _patched(row: Row, x: Real, token: int) -> Real:
    span = view(row.spans + 8 * (token // SPAN), np.int32)
    at, end, patches = i64(span[0]), i64(span[1]), view(row.patches, np.int32)
    if at < 0:
        return NAN
    while at < end:
        middle = (at + end) >> 1
        if patches[2 * middle] == token:
            x = view(row.patches, np.float32)[2 * middle + 1]
        if patches[2 * middle] <= token:
            at = middle + 1
        else:
            end = middle
    if row.allowed:
        word = i64(view(row.allowed + (token >> 5) * row.allowed_stride, np.int32)[0])
        return x if word >> (token & 31) & 1 else x + MASKED
    return x


@device
def logit(row: Row, token: int) -> Real:
    stored = min(token, row.vocab - 1)
    x = _widen(
        u32(view(row.address + stored * (ITEM_BYTES if ALIGNED else row.item_stride), _ITEM)[0]),
        False,
    )
    if EDITED:
        x = _patched(row, x, stored)
    return x if token < row.vocab else MASKED


@device
def _gather_pack(row: Row, at: int) -> Pack:
    return (
        logit(row, at), logit(row, at + 1), logit(row, at + 2), logit(row, at + 3),
        logit(row, at + 4), logit(row, at + 5), logit(row, at + 6), logit(row, at + 7),
    )  # fmt: skip


@device
def _fetch_words(row: Row, at: int, streamed: bool) -> Any:
    """A pack as it is stored. Only float32 needs the second four words."""
    low = high = (_MASKED_WORD, _MASKED_WORD, _MASKED_WORD, _MASKED_WORD)
    if at < row.vocab:
        address = row.address + at * ITEM_BYTES
        low = stream_16_bytes(address) if streamed else load_16_bytes(address)
        if FLOAT32:
            high = load_16_bytes(address + 16)
    return low, high


@device
def _unpack(words: Any) -> Pack:
    a, b = words
    if FLOAT32:
        w = a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]
    else:
        w = a[0], a[0], a[1], a[1], a[2], a[2], a[3], a[3]
    return (
        _widen(w[0], False), _widen(w[1], True), _widen(w[2], False), _widen(w[3], True),
        _widen(w[4], False), _widen(w[5], True), _widen(w[6], False), _widen(w[7], True),
    )  # fmt: skip


@device
def fetch_packs(row: Row, starts: Any, streamed: bool) -> Any:
    """The four packs at `starts` of a fetchable row, as they are stored."""
    a, b, c, d = starts
    w, x = _fetch_words(row, a, streamed), _fetch_words(row, b, streamed)
    return w, x, _fetch_words(row, c, streamed), _fetch_words(row, d, streamed)


@device
def unpack(stored: Any) -> Packs:
    return _unpack(stored[0]), _unpack(stored[1]), _unpack(stored[2]), _unpack(stored[3])


@device
def load_pack(row: Row, at: int) -> Pack:
    return _unpack(_fetch_words(row, at, False)) if FETCHABLE else _gather_pack(row, at)


@device
def load_packs(row: Row, starts: Any) -> Packs:
    """The four packs at `starts`. All their loads go out together."""
    if FETCHABLE:
        return unpack(fetch_packs(row, starts, False))
    a, b, c, d = starts
    return _gather_pack(row, a), _gather_pack(row, b), _gather_pack(row, c), _gather_pack(row, d)


@device
def starts_in_tile(tile: int) -> Any:
    at = tile * TILE + lane_id() * PACK
    return at, at + TILE // 4, at + TILE // 2, at + 3 * TILE // 4


@device
def pack_max(x: Pack) -> Real:
    left = max_or_nan(max_or_nan(x[0], x[1]), max_or_nan(x[2], x[3]))
    return max_or_nan(left, max_or_nan(max_or_nan(x[4], x[5]), max_or_nan(x[6], x[7])))


@device
def pack_reaching(x: Pack, floor: Real) -> int:
    bits = 0
    for i in range(PACK):
        bits |= 1 << i if x[i] >= floor else 0
    return bits


@device
def reaching(x: Packs, floor: Real) -> int:
    """A bit for each of the 32 logits that is at least `floor`."""
    low = pack_reaching(x[0], floor) | pack_reaching(x[1], floor) << 8
    return i64(u32(low | pack_reaching(x[2], floor) << 16 | pack_reaching(x[3], floor) << 24))


@device
def warp_total(value: int) -> int:
    """`warp_sum` of an int64 that is not negative, in three pieces whose sums fit 32 bits."""
    low, middle = warp_sum(u32(value & _PIECE)), warp_sum(u32(value >> 27 & _PIECE))
    return i64(low) + (i64(middle) << 27) + (i64(warp_sum(u32(value >> 54))) << 54)


@device
def _pack_sum(x: Pack, scale: Scale) -> int:
    total = ZERO
    for i in range(PACK):
        total = add_weight(scale, total, x[i])
    return i64(total)


@device
def tile_sum(x: Packs, scale: Scale) -> int:
    """The sum of a tile's weights beside its own best, which `scale` holds."""
    half = _pack_sum(x[0], scale) + _pack_sum(x[1], scale)
    return warp_total(half + _pack_sum(x[2], scale) + _pack_sum(x[3], scale))

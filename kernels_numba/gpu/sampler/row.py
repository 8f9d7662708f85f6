"""Reading one row of logits, with its edits. A lane reads four packs at a time."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id
from kernels_numba.gpu.primitives import (
    any_view,
    count_bits,
    load_16_bytes,
    stream_16_bytes,
    view,
)
from kernels_numba.gpu.runtime import Real, device, f32, i64, u32

from .call import NODE_BYTES, TILE_NODES_AT, Kept, Logits, Output, Patches, address_in, address_of
from .exact import MASKED, MAX_VOCAB, WORD, logprob, value_of
from .pack import (
    FLOAT32,
    ITEM_BYTES,
    MASKED_WORD,
    PACK,
    Pack,
    Stored,
    ban,
    widen,
    widen_pack,
)
from .variant import ALIGNED, EDITED

GROUP = 4 * PACK
TILE = WARP * GROUP
_ITEM = np.uint32 if FLOAT32 else np.uint16


class Row(NamedTuple):
    address: int  # 0 if there is nothing to read
    item_stride: int
    vocab: int
    patches: int  # 0 if there are none; they may be in shared memory or in global
    allowed: int
    allowed_stride: int


class GroupEdits(NamedTuple):
    """A bit for each token of a group, and where the values of the patched ones start."""

    banned: int
    patched: int
    first: int


@device
def open_row(logits: Logits, edits: Patches, at: Output) -> Row:
    vocab = logits.vocab & (2 * MAX_VOCAB - 1)  # which lets the compiler keep it in 32 bits
    patches = allowed = stride = i64(0)
    if EDITED:
        patches, stride = edits.address + at.number * edits.stride, edits.allowed.item_stride
        allowed = (
            address_in(edits.allowed.first, at.request) + at.place * edits.allowed_place_stride
        )
    return Row(address_of(logits, at), logits.item_stride, vocab, patches, allowed, stride)


@device
def offset_of(children: int, first: int, child: int, size: int) -> int:
    return i64(u32(first + size * i64(count_bits(children & ((1 << child) - 1)))))


@device
def banned_at(row: Row, token: int) -> int:
    if EDITED and row.allowed and token < row.vocab:
        return i64(view(row.allowed + (token >> 5) * row.allowed_stride, np.uint32)[0]) ^ WORD
    return i64(0)


@device
def edits_at(row: Row, token: int, banned: int) -> GroupEdits:
    """Those of the group that holds `token`."""
    if EDITED and row.patches and token < row.vocab:
        tile = any_view(row.patches + TILE_NODES_AT, np.int64)[token >> 10]
        group = token >> 5 & (WARP - 1)
        if tile >> group & 1:
            offset = offset_of(tile, tile >> 32, group, NODE_BYTES)
            node = any_view(row.patches + offset, np.int64)[0]
            return GroupEdits(banned, node & WORD, node >> 32)
    return GroupEdits(banned, i64(0), i64(0))


@device
def patch_at(row: Row, edits: GroupEdits, child: int) -> Real:
    return any_view(row.patches + offset_of(edits.patched, edits.first, child, 4), np.float32)[0]


@device
def _fetch(row: Row, token: int) -> Any:
    at = row.address + min(token, row.vocab - 1) * (ITEM_BYTES if ALIGNED else row.item_stride)
    word = u32(view(at, _ITEM)[0])
    return word if token < row.vocab else MASKED_WORD


@device
def raw_logit(row: Row, token: int) -> Real:
    return widen(_fetch(row, token), False)


@device
def logit(row: Row, token: int) -> Real:
    x = raw_logit(row, token)
    if EDITED:
        edits, child = edits_at(row, token, banned_at(row, token)), token & (GROUP - 1)
        x = patch_at(row, edits, child) if edits.patched >> child & 1 else x
        x = x + MASKED if edits.banned >> child & 1 else x
    return x


@device
def _gather_word(row: Row, at: int, j: int) -> Any:
    if FLOAT32:
        return _fetch(row, at + j)
    low, high = i64(_fetch(row, at + 2 * j)), i64(_fetch(row, at + 2 * j + 1))
    return u32(low & 0xFFFF | (high & 0xFFFF) << 16)


@device
def _fetch_words(row: Row, at: int, streamed: bool) -> Any:
    if not ALIGNED:
        a, b = _gather_word(row, at, 0), _gather_word(row, at, 1)
        return a, b, _gather_word(row, at, 2), _gather_word(row, at, 3)
    words = MASKED_WORD, MASKED_WORD, MASKED_WORD, MASKED_WORD
    if at < row.vocab:
        address = row.address + at * ITEM_BYTES
        words = stream_16_bytes(address) if streamed else load_16_bytes(address)
    return words


@device
def fetch_pack(row: Row, at: int, streamed: bool) -> Stored:
    if FLOAT32:
        return _fetch_words(row, at, streamed) + _fetch_words(row, at + 4, streamed)
    return _fetch_words(row, at, streamed)


@device
def fetch_packs(row: Row, starts: Any, streamed: bool) -> Any:
    """All their loads go out together."""
    a, b = fetch_pack(row, starts[0], streamed), fetch_pack(row, starts[1], streamed)
    return a, b, fetch_pack(row, starts[2], streamed), fetch_pack(row, starts[3], streamed)


@device
def _patch(x: Real, bits: tuple[int, int], place: int, at: int) -> tuple[Real, int]:
    """`bits` say which logits have a patch, and which show it. Also returns the next address."""
    x = any_view(at, np.float32)[0] if bits[1] >> place & 1 else x
    return x, at + 4 if bits[0] >> place & 1 else at


@device
def _patch_four(x: Pack, bits: tuple[int, int], first: int, at: int) -> tuple[Pack, int]:
    a, at = _patch(x[0], bits, first, at)
    b, at = _patch(x[1], bits, first + 1, at)
    c, at = _patch(x[2], bits, first + 2, at)
    d, at = _patch(x[3], bits, first + 3, at)
    return (a, b, c, d), at


@device
def unpack(row: Row, stored: Stored, edits: GroupEdits, at: int) -> Pack:
    """The logits of the pack at `at`, which already has its bans."""
    x, first = widen_pack(stored), at & (GROUP - 1)
    if EDITED and (edits.patched & ~edits.banned) >> first & 0xFF:
        bits = edits.patched >> first, (edits.patched & ~edits.banned) >> first
        at = row.patches + offset_of(edits.patched, edits.first, first, 4)
        low, at = _patch_four(x[:4], bits, 0, at)
        x = low + _patch_four(x[4:], bits, 4, at)[0]
    return x


@device
def _edited(row: Row, stored: Stored, at: int) -> Pack:
    if not EDITED:
        return widen_pack(stored)
    edits = edits_at(row, at, banned_at(row, at))
    return unpack(row, ban(stored, edits.banned >> (at & (GROUP - 1))), edits, at)


@device
def load_pack(row: Row, at: int) -> Pack:
    """Of a row that is known to be sound."""
    return _edited(row, fetch_pack(row, at, False), at)


@device
def load_packs(row: Row, starts: Any) -> Any:
    stored = fetch_packs(row, starts, False)
    a, b = _edited(row, stored[0], starts[0]), _edited(row, stored[1], starts[1])
    return a, b, _edited(row, stored[2], starts[2]), _edited(row, stored[3], starts[3])


@device
def starts_in_tile(tile: int) -> Any:
    at = tile * TILE + lane_id() * PACK
    return at, at + TILE // 4, at + TILE // 2, at + 3 * TILE // 4


@device
def logprob_of(row: Row, token: int, kept: Kept, raw: int, temperature: Real) -> Real:
    x = raw_logit(row, token) if raw else logit(row, token)
    best, total = (kept.raw_best_key, kept.raw_total) if raw else (kept.best_key, kept.total)
    return logprob(x, value_of(best), f32(1) if raw else temperature, total)

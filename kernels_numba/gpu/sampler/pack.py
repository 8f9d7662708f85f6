"""Eight logits: as the words that memory holds, and as a tuple of float32."""

from typing import Any

from kernels_numba.gpu.primitives import (
    add_pair,
    float32_from_bits,
    float32_from_half_bits,
    float_bits,
    max_or_nan,
    max_pair,
    shift_in_sign,
    warp_sum,
)
from kernels_numba.gpu.runtime import Real, device, i64, target, u32

from .exact import MASKED, NAN, WORD, ZERO, Scale, add_weight, flush, gap_to
from .variant import DTYPE, FROM_PROBS

Stored = Any  # 8 words of float32, or else 4
Pack = tuple[Real, ...]
FLOAT32, FLOAT16 = DTYPE == 0, DTYPE == 1
ITEM_BYTES = 4 if FLOAT32 else 2
PACK = 8
MASKED_WORD = u32(0 if FROM_PROBS else (0xFF800000, 0xFC00FC00, 0xFF80FF80)[DTYPE])
_IN_PAIRS = not FLOAT32 and not FROM_PROBS and target.capability >= (8, 0)
_MASKED_HALF = int(MASKED_WORD) >> 16
_PIECE = (1 << 27) - 1


@device
def as_logit(x: Real) -> Real:
    if FROM_PROBS:
        return MASKED if flush(x) == ZERO else x if x > ZERO else NAN
    return x


@device
def widen(word: Any, upper: bool) -> Real:
    if FLOAT32:
        x = float32_from_bits(word)
    elif FLOAT16:
        x = float32_from_half_bits(word >> u32(16) if upper else word)
    else:
        x = float32_from_bits(word & u32(0xFFFF0000) if upper else word << u32(16))
    return as_logit(x)


@device
def widen_pack(s: Stored) -> Pack:
    w = s if FLOAT32 else (s[0], s[0], s[1], s[1], s[2], s[2], s[3], s[3])
    return (
        widen(w[0], False), widen(w[1], True), widen(w[2], False), widen(w[3], True),
        widen(w[4], False), widen(w[5], True), widen(w[6], False), widen(w[7], True),
    )  # fmt: skip


@device
def pack_max(x: Pack) -> Real:
    left = max_or_nan(max_or_nan(x[0], x[1]), max_or_nan(x[2], x[3]))
    return max_or_nan(left, max_or_nan(max_or_nan(x[4], x[5]), max_or_nan(x[6], x[7])))


@device
def stored_max(s: Stored) -> Real:
    """16-bit logits are compared and banned two at a time, as they are stored."""
    if _IN_PAIRS:
        pair = max_pair(max_pair(s[0], s[1], FLOAT16), max_pair(s[2], s[3], FLOAT16), FLOAT16)
        return max_or_nan(widen(pair, False), widen(pair, True))
    return pack_max(widen_pack(s))


@device
def _ban_word(word: Any, bits: int, j: int) -> Any:
    if FLOAT32:
        return float_bits(float32_from_bits(word) + MASKED) if bits >> j & 1 else word
    spread = (bits & 0xFF) * 0x8001  # each odd bit lies 16 above the even one before it
    bans = i64(u32((spread & 0x10001 << 2 * j) * (_MASKED_HALF >> 2 * j)))
    if _IN_PAIRS:
        return add_pair(word, bans, FLOAT16)
    pair = i64(word)
    for half in range(2):
        nan = 0xFFFF << 16 * half
        if bans & nan:
            pair = pair & ~nan | (bans & nan if widen(word, half == 1) < -MASKED else nan)
    return u32(pair)


@device
def ban(s: Stored, bits: int) -> Stored:
    """Adds -inf to the logits whose bits are set, of the lowest 8."""
    low = (
        _ban_word(s[0], bits, 0), _ban_word(s[1], bits, 1),
        _ban_word(s[2], bits, 2), _ban_word(s[3], bits, 3),
    )  # fmt: skip
    if FLOAT32:
        return low + (  # noqa: RUF005
            _ban_word(s[4], bits, 4), _ban_word(s[5], bits, 5),
            _ban_word(s[6], bits, 6), _ban_word(s[7], bits, 7),
        )  # fmt: skip
    return low


@device
def push_if_under(bits: Any, x: Real, floor: Real) -> Any:
    """Shift in a bit that is set if x is under `floor`. The difference must not be NaN."""
    return shift_in_sign(bits, x - floor)


@device
def _push_pack(bits: Any, x: Pack, floor: Real) -> Any:
    for i in range(PACK):
        bits = push_if_under(bits, x[PACK - 1 - i], floor)
    return bits


@device
def pack_reaching(x: Pack, floor: Real) -> int:
    return i64(u32(~_push_pack(u32(WORD), x, floor)))


@device
def reaching(x: Any, floor: Real) -> int:
    """A bit for each logit of four packs that is at least `floor`."""
    upper = _push_pack(_push_pack(u32(0), x[3], floor), x[2], floor)
    return i64(u32(~_push_pack(_push_pack(upper, x[1], floor), x[0], floor)))


@device
def warp_total(value: int) -> int:
    """`warp_sum` of an int64 that is not negative, in three pieces whose sums fit 32 bits."""
    low, middle = warp_sum(u32(value & _PIECE)), warp_sum(u32(value >> 27 & _PIECE))
    return i64(low) + (i64(middle) << 27) + (i64(warp_sum(u32(value >> 54))) << 54)


@device
def pack_sum(x: Pack, scale: Scale) -> int:
    """A pack's share of its tile's sum. `scale` holds the tile's best."""
    total = ZERO
    for i in range(PACK):
        total = add_weight(scale, total, gap_to(x[i], scale.best))
    return i64(total)


@device
def tile_sum(x: Any, scale: Scale) -> int:
    half = pack_sum(x[0], scale) + pack_sum(x[1], scale)
    return warp_total(half + pack_sum(x[2], scale) + pack_sum(x[3], scale))

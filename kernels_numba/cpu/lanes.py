"""Vectors, and raw pointers to load them from, for Numba.

LLVM's vectoriser cannot compact a list or transpose a tile, so the sampler spells its vector code
out. Only target-neutral IR is used: it is one instruction an operation on AVX2, and right anywhere.
Where one operand is a vector, a scalar operand is cast to its lane type and repeated.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8  # lanes in a register, and in a vector unless it is wide
WIDE = 32  # four registers side by side, which hides the latency of a long chain of operations
_I32 = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int = WIDTH) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        lane = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(lane, lanes.count))


def _shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(order)), list(order)))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _common(*operands: Any) -> Any:
    return next((kind for kind in operands if isinstance(kind, Lanes)), operands[0])


def _like(kind: Any, dtype: Any) -> Any:
    return Lanes(dtype, kind.count) if isinstance(kind, Lanes) else dtype


def _coerce(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if isinstance(source, Lanes) or not isinstance(target, Lanes):
        return context.cast(builder, value, source, target)
    blank = ir.Constant(context.get_value_type(target), None)
    first = builder.insert_element(
        blank, context.cast(builder, value, source, target.dtype), _I32(0)
    )
    return _shuffle(builder, first, blank, [0] * target.count)


def _operation(result: Any, operands: Sequence[Any], emit: Callable[..., Any], *to: Any) -> Any:
    """What an intrinsic returns. `emit(builder, *values)` gets the operands cast to `to`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = zip(values, signature.args, to or signature.args, strict=True)
        emitted = emit(builder, *(_coerce(context, builder, *each) for each in cast))
        return context.get_dummy_value() if result == types.none else emitted

    return result(*operands), generate


def _define_operator(function: Any, floating: str | None, integer: str | None) -> None:
    """Give `function` to vectors, as a method of the IR builder or as a comparison's symbol."""
    compares = not (floating or integer or "").rstrip("_").isalpha()

    @type_callable(function)
    def typing(_: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            if isinstance(kind := _common(a, b), Lanes):
                return _like(kind, types.boolean) if compares else kind
            return None

        return typer

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        a, b = (_coerce(context, builder, *pair, kind) for pair in pairs)
        is_float = isinstance(kind.dtype, types.Float)
        if compares:
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(floating, a, b)
        return getattr(builder, str(floating if is_float else integer))(a, b)

    for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *operands)(lowering)


for _functions, _floating, _integer in [
    ((operator.add, operator.iadd), "fadd", "add"),
    ((operator.sub,), "fsub", "sub"),
    ((operator.mul,), "fmul", "mul"),
    ((operator.truediv,), "fdiv", None),
    ((operator.and_,), None, "and_"),
    ((operator.or_, operator.ior), None, "or_"),
    ((operator.lshift,), None, "shl"),
    ((operator.lt,), "<", "<"),
    ((operator.gt,), ">", ">"),
    ((operator.ge,), ">=", ">="),
    ((operator.eq,), "==", "=="),
]:
    for _function in _functions:
        _define_operator(_function, _floating, _integer)


@intrinsic
def repeat(_: Any, x: Any) -> Any:
    kind = Lanes(types.unliteral(x))
    return _operation(kind, [x], lambda builder, lanes: lanes, kind)


@intrinsic
def repeat_wide(_: Any, x: Any) -> Any:
    kind = Lanes(types.unliteral(x), WIDE)
    return _operation(kind, [x], lambda builder, lanes: lanes, kind)


@intrinsic
def quarters(_: Any, v: Any) -> Any:
    def emit(builder: Any, v: Any) -> Any:
        parts = [_shuffle(builder, v, v, range(at, at + WIDTH)) for at in range(0, WIDE, WIDTH)]
        return cgutils.pack_array(builder, parts)

    return _operation(types.UniTuple(Lanes(v.dtype), 4), [v], emit)


@intrinsic
def lane_numbers(_: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(_I32, WIDTH), list(range(WIDTH)))
    return _operation(Lanes(types.int32), [], lambda builder: numbers)


@intrinsic
def first_lane(_: Any, v: Any) -> Any:
    return _operation(v.dtype, [v], lambda builder, v: builder.extract_element(v, _I32(0)))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, on vectors or on scalars of a's type."""
    kind = _common(a, b, c)
    suffix = (
        f"v{kind.count}f{kind.dtype.bitwidth}" if isinstance(kind, Lanes) else f"f{kind.bitwidth}"
    )

    def emit(builder: Any, *values: Any) -> Any:
        return _call(builder, f"llvm.fma.{suffix}", values[0].type, *values)

    return _operation(kind, [a, b, c], emit, kind, kind, kind)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Two scalars give int32 lanes."""
    kind = _common(a, b)
    kind = kind if isinstance(kind, Lanes) else _like(mask, types.int32)
    return _operation(kind, [mask, a, b], ir.IRBuilder.select, mask, kind, kind)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    kind = _common(a, b)
    return _operation(kind, [a, b], _larger, kind, kind)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def smaller(_: Any, a: Any, b: Any) -> Any:
    return _operation(a, [a, b], _smaller)


@intrinsic
def either_nan(_: Any, a: Any, b: Any) -> Any:
    return _operation(
        _like(a, types.boolean), [a, b], lambda builder, a, b: builder.fcmp_unordered("uno", a, b)
    )


@intrinsic
def truncate(_: Any, v: Any) -> Any:
    name = f"llvm.trunc.v{v.count}f32"
    return _operation(v, [v], lambda builder, v: _call(builder, name, v.type, v))


@intrinsic
def to_float64(_: Any, v: Any) -> Any:
    wide = ir.VectorType(ir.DoubleType(), v.count)
    return _operation(_like(v, types.float64), [v], lambda builder, v: builder.fpext(v, wide))


@intrinsic
def to_int32(_: Any, v: Any) -> Any:
    """From shorter unsigned integers."""
    wide = ir.VectorType(_I32, v.count)
    return _operation(_like(v, types.int32), [v], lambda builder, v: builder.zext(v, wide))


@intrinsic
def to_int64(_: Any, v: Any) -> Any:
    """From floats, truncated."""
    wide = ir.VectorType(ir.IntType(64), v.count)
    return _operation(_like(v, types.int64), [v], lambda builder, v: builder.fptosi(v, wide))


@intrinsic
def reinterpret(_: Any, v: Any, dtype: Any) -> Any:
    """The bits of a vector or a scalar, read as `dtype`."""
    kind = _like(v, dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(v, dtype), generate


def _fold(builder: Any, v: Any, combine: Callable[..., Any]) -> Any:
    while (half := v.type.count // 2) >= 1:
        low, high = (_shuffle(builder, v, v, range(at, at + half)) for at in (0, half))
        v = combine(builder, low, high)
    return builder.extract_element(v, _I32(0))


@intrinsic
def largest(_: Any, v: Any) -> Any:
    return _operation(v.dtype, [v], lambda builder, v: _fold(builder, v, _larger))


@intrinsic
def total(_: Any, v: Any) -> Any:
    """The sum of the lanes, in no stated order: use it only where the sum is exact."""
    add = ir.IRBuilder.fadd if isinstance(v.dtype, types.Float) else ir.IRBuilder.add
    return _operation(v.dtype, [v], lambda builder, v: _fold(builder, v, add))


@intrinsic
def bitmask(_: Any, mask: Any) -> Any:
    """An integer whose bit i is lane i."""

    def emit(builder: Any, mask: Any) -> Any:
        return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))

    return _operation(types.int64, [mask], emit)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return _operation(types.int64, [bits], ir.IRBuilder.ctpop, types.int64)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.cttz(bits, cgutils.false_bit)

    return _operation(types.int64, [bits], emit, types.int64)


@intrinsic
def set_lanes(_: Any, bits: Any) -> Any:
    """The numbers of the lanes whose bit is set, and then zeros."""

    def emit(builder: Any, bits: Any) -> Any:
        orders = bytearray()
        for mask in range(1 << WIDTH):
            orders += bytes(i for i in range(WIDTH) if mask >> i & 1).ljust(WIDTH, b"\0")
        table = builder.module.globals.get("lane_orders") or cgutils.global_constant(
            builder.module, "lane_orders", cgutils.make_bytearray(orders)
        )
        line = builder.bitcast(table, ir.VectorType(ir.IntType(8), WIDTH).as_pointer())
        order = builder.load(builder.gep(line, [bits]), align=1)
        return builder.zext(order, ir.VectorType(_I32, WIDTH))

    return _operation(Lanes(types.int32), [bits], emit, types.int64)


@intrinsic
def permute(_: Any, v: Any, order: Any) -> Any:
    """Lane i of the result is lane `order[i]` of `v`."""

    def emit(builder: Any, v: Any, order: Any) -> Any:
        moved = v
        for i in range(WIDTH):  # LLVM turns this pattern into one permutation
            lane = builder.extract_element(v, builder.extract_element(order, _I32(i)))
            moved = builder.insert_element(moved, lane, _I32(i))
        return moved

    return _operation(v, [v, order], emit)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """A pointer to `dtype`. Unlike an array it is not counted, and indexing it never wraps."""
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(address, dtype), generate


@intrinsic
def advance(_: Any, p: Any, count: Any) -> Any:
    return _operation(p, [p, count], lambda builder, p, i: builder.gep(p, [i]), p, types.int64)


def _vector_at(builder: Any, p: Any, index: Any, width: int) -> Any:
    vector = ir.VectorType(p.type.pointee, width)
    return builder.bitcast(builder.gep(p, [index]), vector.as_pointer())


def _loading(p: Any, index: Any, count: int) -> Any:
    def emit(builder: Any, p: Any, index: Any) -> Any:
        return builder.load(_vector_at(builder, p, index, count), align=1)

    return _operation(Lanes(p.dtype, count), [p, index], emit, p, types.int64)


@intrinsic
def load(_: Any, p: Any, index: Any) -> Any:
    return _loading(p, index, WIDTH)


@intrinsic
def load_wide(_: Any, p: Any, index: Any) -> Any:
    return _loading(p, index, WIDE)


@intrinsic
def store(_: Any, p: Any, index: Any, v: Any) -> Any:
    def emit(builder: Any, p: Any, index: Any, v: Any) -> None:
        builder.store(v, _vector_at(builder, p, index, v.type.count), align=1)

    return _operation(types.none, [p, index, v], emit, p, types.int64, _like(v, p.dtype))


@intrinsic
def load_columns(_: Any, p: Any, index: Any) -> Any:
    """The first four columns of the 8 x 8 matrix at p[index], as a wide vector."""

    def emit(builder: Any, p: Any, index: Any) -> Any:
        corner = builder.gep(p, [index])
        rows = [
            builder.load(_vector_at(builder, corner, _I32(8 * i), 4), align=1) for i in range(8)
        ]
        a, b, c, d = (_shuffle(builder, rows[i], rows[i + 4], range(8)) for i in range(4))
        columns = []
        for pairs in [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]:
            ab, cd = _shuffle(builder, a, b, pairs), _shuffle(builder, c, d, pairs)
            for quads in [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]:
                columns.append(_shuffle(builder, ab, cd, quads))
        left, right = (_shuffle(builder, columns[i], columns[i + 1], range(16)) for i in (0, 2))
        return _shuffle(builder, left, right, range(WIDE))

    return _operation(Lanes(p.dtype, WIDE), [p, index], emit, p, types.int64)


@intrinsic
def sort_64(_: Any, source: Any, target: Any) -> Any:
    """Store 64 floats, none a NaN, from the largest down. It is a bitonic sorting network."""

    def emit(builder: Any, source: Any, target: Any) -> None:
        # Near ranks are compared most often. So they lie in one lane of different registers.
        transposed = [i % WIDTH * WIDTH + i // WIDTH for i in range(64)]
        v = builder.load(_vector_at(builder, source, _I32(0), 64), align=1)
        for level in range(1, 7):
            for flip in (2**level - 1, *(2**bit for bit in reversed(range(level - 1)))):
                upper = sorted(transposed[rank] for rank in range(64) if rank < rank ^ flip)
                if flip >= WIDTH:  # in the order of a shuffle that keeps to its half of a register
                    upper.sort(key=lambda place: (place // 16, place & 4))
                places = [*upper, *(place ^ transposed[flip] for place in upper)]
                a, b = _shuffle(builder, v, v, places[:32]), _shuffle(builder, v, v, places[32:])
                back = [places.index(place) for place in range(64)]
                v = _shuffle(builder, _larger(builder, a, b), _smaller(builder, a, b), back)
        v = _shuffle(builder, v, v, transposed)
        builder.store(v, _vector_at(builder, target, _I32(0), 64), align=1)

    return _operation(types.none, [source, target], emit)


@intrinsic
def prefetch(_: Any, p: Any, index: Any) -> Any:
    """Ask for p[index] to be cached. The address need not be valid."""

    def emit(builder: Any, p: Any, index: Any) -> None:
        byte = builder.bitcast(builder.gep(p, [index]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _I32(0), _I32(3), _I32(1))

    return _operation(types.none, [p, index], emit, p, types.int64)


@intrinsic
def multiply_high(_: Any, a: Any, b: Any) -> Any:
    """The high 64 bits of an unsigned 128-bit product."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
        return builder.trunc(builder.lshr(product, wide(64)), a.type)

    return _operation(types.int64, [a, b], emit, types.uint64, types.uint64)


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Add 1 to counter[0] atomically, and return what it held."""

    def emit(builder: Any, counter: Any) -> Any:
        return builder.atomic_rmw("add", counter, counter.type.pointee(1), "monotonic")

    return _operation(counter.dtype, [counter], emit)

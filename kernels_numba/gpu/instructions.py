"""The primitives as PTX instructions. `primitives` says what each one does."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from kernels_numba.gpu.runtime import target

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_GLOBAL, _SHARED = 1, 3
_REGISTER_CLASS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
_ALL_LANES = "0xffffffff"


def emit(builder: Any, text: str, results: Sequence[Any], *operands: Any, pure: bool = True) -> Any:
    """Inline PTX. One that is not `pure` stays in order with memory accesses."""
    classes = [f"={_REGISTER_CLASS[str(kind)]}" for kind in results]
    classes += [_REGISTER_CLASS[str(operand.type)] for operand in operands]
    returned = ir.LiteralStructType(results) if len(results) > 1 else (*results, ir.VoidType())[0]
    kind = ir.FunctionType(returned, [operand.type for operand in operands])
    constraints = ",".join(classes if pure else [*classes, "~{memory}"])
    return builder.asm(kind, text, constraints, operands, side_effect=not pure)


def _instruction(text: str, result: Any, *parameters: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, text, [context.get_value_type(result)], *arguments)

    return result(*parameters), generate


def _bit_cast(result: Any, parameter: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(parameter), generate


def unbounded_array(dtype: Any, locate: Any, *parameters: Any) -> tuple[Any, Any]:
    kind = types.Array(dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = context.get_data_type(kind.dtype)
        array = context.make_array(kind)(context, builder)
        pointer = locate(builder, arguments)
        if pointer.type.addrspace:
            pointer = builder.addrspacecast(pointer, I8.as_pointer())
        size = I64(context.get_abi_sizeof(item))
        # A shape of zero also turns Numba's wrapping of negative indices into nothing.
        data = builder.bitcast(pointer, item.as_pointer())
        context.populate_array(
            array, data=data, shape=[I64(0)], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(*parameters), generate


@intrinsic
def view(typing: Any, address: Any, dtype: Any) -> Any:
    def locate(builder: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], I8.as_pointer(_GLOBAL))

    return unbounded_array(dtype.instance_type, locate, types.int64, dtype)


def shared_bytes(builder: Any, name: str, size: int, at: Any) -> Any:
    memory = builder.module.globals.get(name)
    if memory is None:
        kind = ir.ArrayType(I8, size)
        memory = ir.GlobalVariable(builder.module, kind, name, _SHARED)
        memory.linkage, memory.align = "external", 16
        if size:
            memory.linkage, memory.initializer = "linkonce_odr", kind(ir.Undefined)
    return builder.gep(memory, [I32(0), at])


@intrinsic
def shared_view(typing: Any, offset: Any, dtype: Any) -> Any:
    def locate(builder: Any, arguments: Any) -> Any:
        return shared_bytes(builder, "dynamic_shared", 0, arguments[0])

    return unbounded_array(dtype.instance_type, locate, types.int64, dtype)


@intrinsic
def shared_address(typing: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        own = shared_bytes(builder, "dynamic_shared", 0, arguments[0])
        return builder.ptrtoint(builder.addrspacecast(own, I8.as_pointer()), I64)

    return types.int64(types.int64), generate


@intrinsic
def any_view(typing: Any, address: Any, dtype: Any) -> Any:
    def locate(builder: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], I8.as_pointer())

    return unbounded_array(dtype.instance_type, locate, types.int64, dtype)


@intrinsic
def warp_slots(typing: Any) -> Any:
    return unbounded_array(
        types.int64, lambda builder, _: shared_bytes(builder, "warp_slots", 32 * 8, I32(0))
    )


@intrinsic
def load_16_bytes(typing: Any, address: Any) -> Any:
    words = types.UniTuple(types.uint32, 4)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(I32, 4)
        loaded = builder.load(builder.inttoptr(arguments[0], kind.as_pointer(_GLOBAL)), align=16)
        parts = [builder.extract_element(loaded, I32(i)) for i in range(4)]
        return context.make_tuple(builder, words, parts)

    return words(types.int64), generate


@intrinsic
def stream_16_bytes(typing: Any, address: Any) -> Any:
    words = types.UniTuple(types.uint32, 4)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        text = "ld.global.L1::no_allocate.v4.u32 {$0, $1, $2, $3}, [$4];"
        loaded = emit(builder, text, [I32] * 4, arguments[0], pure=False)
        parts = [builder.extract_value(loaded, i) for i in range(4)]
        return context.make_tuple(builder, words, parts)

    return words(types.int64), generate


@intrinsic
def store_16_bytes(typing: Any, address: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [builder.extract_value(arguments[1], i) for i in range(4)]
        text = "st.global.v4.u32 [$0], {$1, $2, $3, $4};"
        emit(builder, text, [], arguments[0], *parts, pure=False)

    return types.void(types.int64, types.UniTuple(types.uint32, 4)), generate


@intrinsic
def float_bits(typing: Any, value: Any) -> Any:
    return _bit_cast(types.uint32 if value == types.float32 else types.uint64, value)


@intrinsic
def float32_from_bits(typing: Any, bits: Any) -> Any:
    return _bit_cast(types.float32, types.uint32)


@intrinsic
def float64_from_bits(typing: Any, bits: Any) -> Any:
    return _bit_cast(types.float64, types.uint64)


@intrinsic
def float32_from_half_bits(typing: Any, bits: Any) -> Any:
    return _instruction("cvt.f32.f16 $0, $1;", types.float32, types.uint16)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _instruction(f"fma.rn.f{a.bitwidth} $0, $1, $2, $3;", a, a, a, a)


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Any:
    return _instruction(f"mul.rn.f{a.bitwidth} $0, $1, $2;", a, a, a)


@intrinsic
def divide(typing: Any, a: Any, b: Any) -> Any:
    return _instruction(f"div.rn.f{a.bitwidth} $0, $1, $2;", a, a, a)


@intrinsic
def max_or_nan(typing: Any, a: Any, b: Any) -> Any:
    text = "max.NaN.f32 $0, $1, $2;"
    if target.capability < (8, 0):
        text = (
            "{ .reg .pred nan; .reg .f32 most; setp.nan.f32 nan, $1, $2; max.f32 most, $1, $2;"
            " selp.f32 $0, 0f7FFFFFFF, most, nan; }"
        )
    return _instruction(text, types.float32, types.float32, types.float32)


def _on_pairs(of_float16: str, of_bfloat16: str) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, is_float16 = arguments  # a constant, so one of the two falls away
        results = [emit(builder, text, [I32], a, b) for text in (of_float16, of_bfloat16)]
        return builder.select(is_float16, *results)

    return types.uint32(types.uint32, types.uint32, types.boolean), generate


@intrinsic
def max_pair(typing: Any, a: Any, b: Any, is_float16: Any) -> Any:
    return _on_pairs("max.NaN.f16x2 $0, $1, $2;", "max.NaN.bf16x2 $0, $1, $2;")


@intrinsic
def add_pair(typing: Any, a: Any, b: Any, is_float16: Any) -> Any:
    times_one = "{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 $0, $1, ones, $2; }"
    return _on_pairs("add.f16x2 $0, $1, $2;", times_one)


@intrinsic
def about_one_over(typing: Any, x: Any) -> Any:
    return _instruction("rcp.approx.ftz.f32 $0, $1;", types.float32, types.float32)


@intrinsic
def multiply_high(typing: Any, a: Any, b: Any) -> Any:
    return _instruction("mul.hi.u64 $0, $1, $2;", types.uint64, types.uint64, types.uint64)


@intrinsic
def count_bits(typing: Any, value: Any) -> Any:
    return _instruction("popc.b32 $0, $1;", types.int32, types.uint32)


@intrinsic
def highest_bit(typing: Any, value: Any) -> Any:
    return _instruction("bfind.u32 $0, $1;", types.uint32, types.uint32)


@intrinsic
def bit_length(typing: Any, value: Any) -> Any:
    text = "{ .reg .u32 zeros; clz.b64 zeros, $1; sub.s32 $0, 64, zeros; }"
    return _instruction(text, types.int32, types.uint64)


@intrinsic
def shift_in_sign(typing: Any, bits: Any, x: Any) -> Any:
    text = "{ .reg .b32 x; mov.b32 x, $2; shf.l.wrap.b32 $0, x, $1, 1; }"
    return _instruction(text, types.uint32, types.uint32, types.float32)


def _shuffle(builder: Any, mode: str, value: Any, lane: Any) -> Any:
    if value.type == I64:
        low = _shuffle(builder, mode, builder.trunc(value, I32), lane)
        high = _shuffle(builder, mode, builder.trunc(builder.lshr(value, I64(32)), I32), lane)
        return builder.or_(builder.shl(builder.zext(high, I64), I64(32)), builder.zext(low, I64))
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, {_ALL_LANES};"
    return emit(builder, text, [value.type], value, lane, pure=False)


def _reduction(kind: Any, operation: str) -> tuple[Any, Any]:
    kind = types.unliteral(kind)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        if kind.bitwidth == 32 and target.capability >= (8, 0):
            text = f"redux.sync.{operation}.{'s' if kind.signed else 'u'}32 $0, $1, {_ALL_LANES};"
            return emit(builder, text, [I32], value, pure=False)
        compare = builder.icmp_signed if kind.signed else builder.icmp_unsigned
        for step in (16, 8, 4, 2, 1):
            other = _shuffle(builder, "bfly", value, I32(step))
            if operation == "add":
                value = builder.add(value, other)
            else:
                value = builder.select(compare(">", other, value), other, value)
        return value

    return kind(kind), generate


@intrinsic
def warp_sum(typing: Any, value: Any) -> Any:
    return _reduction(value, "add")


@intrinsic
def warp_max(typing: Any, value: Any) -> Any:
    return _reduction(value, "max")


@intrinsic
def warp_inclusive_sum(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        lane = emit(builder, "mov.u32 $0, %laneid;", [I32])
        for step in (1, 2, 4, 8, 16):
            added = builder.add(total, _shuffle(builder, "up", total, I32(step)))
            total = builder.select(builder.icmp_unsigned(">=", lane, I32(step)), added, total)
        return total

    return value(value), generate


@intrinsic
def warp_broadcast(typing: Any, value: Any, lane: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, "idx", *arguments)

    return value(value, types.int32), generate


@intrinsic
def warp_ballot(typing: Any, vote: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        text = (
            "{ .reg .pred vote; setp.ne.u32 vote, $1, 0;"
            f" vote.sync.ballot.b32 $0, vote, {_ALL_LANES}; }}"
        )
        return emit(builder, text, [I32], builder.zext(arguments[0], I32), pure=False)

    return types.uint32(types.boolean), generate


@intrinsic
def warp_barrier(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit(builder, f"bar.warp.sync {_ALL_LANES};", [], pure=False)

    return types.void(), generate


def on_hopper(text: str, *parameters: Any) -> tuple[Any, Any]:
    """A statement that older GPUs leave out."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if target.capability >= (9, 0):
            emit(builder, text, [], *arguments, pure=False)

    return types.void(*parameters), generate


@intrinsic
def wait_for_previous_kernel(typing: Any) -> Any:
    return on_hopper("griddepcontrol.launch_dependents; griddepcontrol.wait;")


@intrinsic
def wait_and_start_next_kernel(typing: Any) -> Any:
    return on_hopper("griddepcontrol.wait; griddepcontrol.launch_dependents;")


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    return on_hopper("prefetch.global.L1 [$0];", types.int64)


@intrinsic
def stay_a_call(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.void(), generate


@intrinsic
def pause(typing: Any, nanoseconds: Any) -> Any:
    return on_hopper("nanosleep.u32 $0;", types.uint32)

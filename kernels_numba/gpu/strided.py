"""A loop over 32-bit indices that stays rolled.

Numba's `range` first works out a 64-bit count of its turns, and is then unrolled four times. Most
loops of a block turn once or twice, so that would be most of their time.
"""

from typing import Any

from numba import types
from numba.cuda import cgutils
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import intrinsic, models, register_model

from kernels_numba.gpu.instructions import I32, I64, emit


class _Strided(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("strided", types.int64)


@register_model(_Strided)
class _StridedModel(models.StructModel):
    def __init__(self, manager: Any, kind: _Strided) -> None:
        index = types.EphemeralPointer(types.int32)
        fields = [("index", index), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, kind, fields)


@intrinsic
def strided(typing: Any, start: Any, stop: Any, step: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loop = context.make_helper(builder, signature.return_type)
        loop.index = cgutils.alloca_once_value(builder, arguments[0])
        loop.stop, loop.step = arguments[1:]
        return loop._getvalue()

    return _Strided()(types.int32, types.int32, types.int32), generate


@lower("iternext", _Strided)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    loop = context.make_helper(builder, signature.args[0], arguments[0])
    index = builder.load(loop.index)
    result.set_valid(builder.icmp_signed("<", index, loop.stop))
    result.yield_(builder.zext(index, I64))
    # LLVM cannot count the turns through this, and the pragma tells ptxas.
    text = r".pragma \22nounroll\22; add.s32 $0, $1, $2;"
    builder.store(emit(builder, text, [I32], index, loop.step), loop.index)

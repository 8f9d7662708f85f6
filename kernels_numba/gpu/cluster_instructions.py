"""The primitives of thread-block clusters as PTX instructions."""

from typing import Any

from numba import types
from numba.cuda.extending import intrinsic

from kernels_numba.gpu.instructions import (
    I8,
    I32,
    I64,
    emit,
    on_hopper,
    shared_bytes,
    unbounded_array,
)
from kernels_numba.gpu.runtime import target

# The cluster's barrier counts warps. One whose lanes have parted would arrive twice.
_JOIN_LANES = "bar.warp.sync 0xffffffff;"


def _cluster_register(name: str, without_clusters: str, mask: int) -> tuple[Any, Any]:
    """The mask tells the compiler that the upper half of the result needs no register."""
    source = name if target.capability >= (9, 0) else without_clusters

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = emit(builder, f"mov.u32 $0, {source};", [I32])
        return builder.zext(builder.and_(value, I32(mask)), I64)

    return types.int64(), generate


@intrinsic
def cluster_size(typing: Any) -> Any:
    return _cluster_register("%cluster_nctarank", "1", 31)


@intrinsic
def cluster_block(typing: Any) -> Any:
    return _cluster_register("%cluster_ctarank", "0", 15)


@intrinsic
def cluster_view(typing: Any, offset: Any, dtype: Any, block: Any) -> Any:
    def locate(builder: Any, arguments: Any) -> Any:
        own = shared_bytes(builder, "dynamic_shared", 0, arguments[0])
        if target.capability < (9, 0):
            return own
        address = builder.ptrtoint(builder.addrspacecast(own, I8.as_pointer()), I64)
        theirs = emit(builder, "mapa.u64 $0, $1, $2;", [I64], address, arguments[2])
        return builder.inttoptr(theirs, I8.as_pointer())

    return unbounded_array(dtype.instance_type, locate, types.int64, dtype, types.uint32)


@intrinsic
def cluster_arrive(typing: Any, shows: Any) -> Any:
    text = (
        "{ .reg .pred own, all; setp.eq.u32 own, $0, 1; setp.eq.u32 all, $0, 2;"
        " @own fence.release.sync_restrict::shared::cta.cluster; @all fence.acq_rel.cluster;"
        f" {_JOIN_LANES} barrier.cluster.arrive.relaxed; }}"
    )
    return on_hopper(text, types.uint32)


@intrinsic
def cluster_wait(typing: Any) -> Any:
    return on_hopper(f"{_JOIN_LANES} barrier.cluster.wait;")


def _on_shared(text: str, result: Any, *are_offsets: bool) -> tuple[Any, Any]:
    """An instruction of Hopper's, some of whose operands are offsets into shared memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        results = [] if result is types.void else [I32]
        if target.capability < (9, 0):
            return I32(1) if results else None
        operands = [
            builder.ptrtoint(shared_bytes(builder, "dynamic_shared", 0, value), I32)
            if is_offset
            else value
            for value, is_offset in zip(arguments, are_offsets, strict=True)
        ]
        value = emit(builder, text, results, *operands, pure=False)
        return value if results else None

    return result(*[types.int32] * len(are_offsets)), generate


@intrinsic
def open_inbox(typing: Any, inbox: Any) -> Any:
    text = "mbarrier.init.shared::cta.b64 [$0], 1; fence.mbarrier_init.release.cluster;"
    return _on_shared(text, types.void, True)


@intrinsic
def show_to_copy_engine(typing: Any) -> Any:
    return on_hopper("fence.proxy.async.shared::cta;")


@intrinsic
def send_to_first_block(typing: Any, offset: Any, nbytes: Any, inbox: Any) -> Any:
    text = (
        "{ .reg .u32 to, inbox; mapa.shared::cluster.u32 to, $0, 0;"
        " mapa.shared::cluster.u32 inbox, $2, 0;"
        " cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        " [to], [$0], $1, [inbox]; }"
    )
    return _on_shared(text, types.void, True, False, True)


@intrinsic
def expect_bytes(typing: Any, inbox: Any, nbytes: Any) -> Any:
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    return _on_shared(text, types.void, True, False)


@intrinsic
def has_received(typing: Any, inbox: Any) -> Any:
    text = (
        "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [$1], 0;"
        " selp.u32 $0, 1, 0, done; }"
    )
    return _on_shared(text, types.uint32, True)

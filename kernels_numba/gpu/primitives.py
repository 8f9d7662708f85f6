"""Operations that Numba-CUDA lacks: raw memory, bit casts, exact arithmetic and warp exchange.

They are machine instructions on a GPU, and Python twins under Numba's simulator. The simulator
computes with NumPy scalars, which keep their width where Numba widens to 64 bits and NVVM fuses
`a * b + c`: so cast where it matters, and multiply floats with `multiply`.
"""

from kernels_numba.gpu.runtime import SIMULATED

if SIMULATED:
    from kernels_numba.gpu import simulator as _impl

    _clusters, _strided = _impl, range
else:
    from kernels_numba.gpu import cluster_instructions as _clusters  # type: ignore[no-redef]
    from kernels_numba.gpu import instructions as _impl  # type: ignore[no-redef]
    from kernels_numba.gpu.strided import strided as _strided

strided = _strided  # `range(start, stop, step)` from 0 to 2^31, at a fraction of its cost
# Memory
view = _impl.view  # view(address, np.int32): an unbounded 1-D array in global memory
shared_view = _impl.shared_view  # the same at a byte offset into dynamic shared memory
shared_address = _impl.shared_address  # of such an offset, for `any_view`
any_view = _impl.any_view  # `view` of an address in global memory or in shared
# 32 int64 of shared memory. `cuda.shared.array` fails to link in a function with two callers.
warp_slots = _impl.warp_slots
load_16_bytes = _impl.load_16_bytes  # four uint32 from an aligned address
stream_16_bytes = _impl.stream_16_bytes  # the same, passing L1 by
store_16_bytes = _impl.store_16_bytes  # (address, four uint32)
prefetch = _impl.prefetch

# Arithmetic
float_bits = _impl.float_bits  # float32 -> uint32, float64 -> uint64
float32_from_bits = _impl.float32_from_bits
float64_from_bits = _impl.float64_from_bits
float32_from_half_bits = _impl.float32_from_half_bits
fma = _impl.fma  # in the type of its first argument
multiply = _impl.multiply  # the same, and never fused with an add
divide = _impl.divide  # the same, correctly rounded
max_or_nan = _impl.max_or_nan  # of two float32
# Of two words of two 16-bit floats each, from sm_80 on: (a, b, whether float16 and not bfloat16).
max_pair = _impl.max_pair
add_pair = _impl.add_pair
about_one_over = _impl.about_one_over  # near enough to divide small integers by
multiply_high = _impl.multiply_high  # the high half of the product of two uint64
count_bits = _impl.count_bits  # of a uint32
highest_bit = _impl.highest_bit  # its number, in a uint32 that is not 0
bit_length = _impl.bit_length  # of a uint64
shift_in_sign = _impl.shift_in_sign  # (uint32, float32): shifted left, with the sign as its new bit

# Warps: every lane of the warp must make the call. Values are integers of 32 or 64 bits.
warp_broadcast = _impl.warp_broadcast  # (value, lane)
warp_ballot = _impl.warp_ballot  # a uint32 of every lane's vote
warp_sum = _impl.warp_sum
warp_max = _impl.warp_max
warp_inclusive_sum = _impl.warp_inclusive_sum
warp_barrier = _impl.warp_barrier

# Clusters. Without them, a block is a cluster of one.
cluster_size = _clusters.cluster_size
cluster_block = _clusters.cluster_block  # the number of this block in its cluster
cluster_view = _clusters.cluster_view  # (offset, dtype, block): `shared_view` in another block
cluster_arrive = _clusters.cluster_arrive  # (0; 1 to show own shared memory; 2 to show all writes)
cluster_wait = _clusters.cluster_wait
# Copies to a cluster's first block. An inbox is the offset of 8 bytes that count what has arrived.
open_inbox = _clusters.open_inbox
show_to_copy_engine = _clusters.show_to_copy_engine
send_to_first_block = _clusters.send_to_first_block  # (offset, bytes, inbox)
expect_bytes = _clusters.expect_bytes  # (inbox, bytes)
has_received = _clusters.has_received  # (inbox)

stay_a_call = _impl.stay_a_call  # keeps the function that calls it from being inlined
pause = _impl.pause  # for about so many nanoseconds

# A kernel launched with `overlap` calls this before it touches global memory. No load may be `.nc`,
# since the compiler may move such a load above the wait.
wait_for_previous_kernel = _impl.wait_for_previous_kernel
# The same, but the next kernel starts only afterwards, when its blocks can spread over all the GPU.
wait_and_start_next_kernel = _impl.wait_and_start_next_kernel

"""Many steps of the synthetic model and the sampler in one call. No scheduling happens here."""

from typing import Any

from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.model import decode, fill_row, prefill, read_context
from kernels_numba.cpu.philox import uniform_bits
from kernels_numba.cpu.sampling import sample_row


@jit(_nrt=False)
def run_steps(
    cache: Any,
    rows: Any,
    chunks: Any,
    end_token: int,
    end_threshold: int,
    logits: Any,
    scratch: Any,
    out: Any,
) -> None:
    """Fill `out[step, row]`. `logits` is room for one row."""
    for step in range(len(out)):
        if step == 0:
            prefill(cache, rows, chunks)
        else:
            decode(cache, rows, out[step - 1])
        for i in range(len(rows)):
            row = rows[i]
            if row.samples:
                fill_row(
                    read_context(cache, row.slot, row.length), end_token, end_threshold, logits
                )
                u = uniform_bits(row.seed, row.position, 0, 0)
                out[step, i] = sample_row(
                    logits, row.temperature, row.top_k, row.top_p, row.min_p, False, u, scratch
                )

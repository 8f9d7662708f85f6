"""The launcher of the beam candidate kernel on both GPU back ends."""

from __future__ import annotations

import numpy as np

from testbed.backends import get_gpu
from testbed.core.plan import Floats, Ints


class GpuBeams:
    def __init__(self, backend: str) -> None:
        self._gpu = get_gpu(backend)
        self._memory = self._gpu.empty(1024, np.int32)

    def rank(
        self, bounds: Ints, beam_scores: Floats, tokens: Ints, logprobs: Floats, keep: int
    ) -> tuple[Floats, Ints]:
        """Each group's best `keep` scores, and their flat indices in `tokens` or -1."""
        gpu, groups = self._gpu, len(bounds) - 1
        inputs = [
            array.reshape(-1).view(np.int32) for array in (bounds, beam_scores, tokens, logprobs)
        ]
        packed, results = np.concatenate(inputs), np.empty((2, groups, keep), np.int32)
        if packed.nbytes + results.nbytes > self._memory.nbytes:
            self._memory = gpu.empty(2 * (packed.size + results.size), np.int32)
        sizes = [self._memory.address, *(array.nbytes for array in inputs), results[0].nbytes]
        *beams, scores, picks = np.cumsum(sizes).tolist()
        gpu.copy(self._memory.address, packed.ctypes.data, packed.nbytes)
        threads = 32 if tokens.size <= 32 * groups else min(256, gpu.max_block)
        kernel = gpu.kernel("beams", "select_candidates")
        kernel(groups, threads, (*beams, tokens.shape[1]), keep, scores, picks)
        gpu.copy(results.ctypes.data, scores, results.nbytes)
        gpu.synchronize()
        return results[0].view(np.float32), results[1]

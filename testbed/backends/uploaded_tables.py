"""The tables of a pool that lives on the host, for models that run on a GPU."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from testbed.backends.gpu import Gpu


class UploadedTables:
    """Stands where a `DevicePool` would, and copies the tables in place of running commands."""

    def __init__(self, gpu: Gpu, read: Callable[[], tuple[np.ndarray, ...]]) -> None:
        self.gpu, self._read = gpu, read
        self.stream = self.generation = 0
        self._arrays = [gpu.zeros(1024, np.int32), gpu.zeros(1024, np.int64)]
        gpu.synchronize()

    @property
    def tables_address(self) -> int:
        return self._arrays[0].address

    @property
    def starts_address(self) -> int:
        return self._arrays[1].address

    def flush(self) -> None:
        for i, host in enumerate(self._read()):
            if host.nbytes > self._arrays[i].nbytes:
                self.gpu.synchronize(self.stream)
                self._arrays[i] = self.gpu.zeros(2 * len(host), host.dtype, self.stream)
                self.generation += 1
            self.gpu.copy(self._arrays[i].address, host.ctypes.data, host.nbytes, self.stream)

    stage = flush

    def launch(self) -> None:
        """There is no kernel to put in a graph."""

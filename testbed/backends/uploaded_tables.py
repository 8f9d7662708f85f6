"""Block tables that live on the host, for models that run on a GPU."""

from __future__ import annotations

import numpy as np

from testbed.backends.gpu import Gpu, Launch
from testbed.core.step import BlockTables


class UploadedTables:
    """Stands where a `DevicePool` would, and copies the tables in place of running commands."""

    def __init__(self, gpu: Gpu, tables: BlockTables, stream: int) -> None:
        self.gpu, self._tables, self.stream = gpu, tables, stream
        self._arrays = [gpu.zeros(1024, np.int32, stream), gpu.zeros(1024, np.int64, stream)]
        self.generation = 0
        self._bind()

    def move_commands(self, target: memoryview) -> None:
        arrays: list[np.ndarray] = [self._tables.tables, self._tables.starts]
        for i, host in enumerate(arrays):
            if host.nbytes > self._arrays[i].nbytes:
                self.gpu.synchronize(self.stream)
                self._arrays[i] = self.gpu.zeros(2 * len(host), host.dtype, self.stream)
                self._bind()
            self.gpu.copy(self._arrays[i].address, host.ctypes.data, host.nbytes, self.stream)

    def launch_at(self, address: int) -> Launch:
        return lambda: None

    def _bind(self) -> None:
        self.tables_address, self.starts_address = (array.address for array in self._arrays)
        self.table_entries = self._arrays[0].shape[0]
        self.generation += 1

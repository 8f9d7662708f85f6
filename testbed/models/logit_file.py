"""Rows of logits on disk, for sampler benchmarks."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from testbed.core.errors import InputError
from testbed.core.plan import Floats


class LogitFile:
    """A float32 `.npy` file that grows by rows and can be loaded after every `append`.

    An earlier file at the path is left alone until there is a row to replace it with.
    """

    def __init__(self, path: str | Path, vocab: int) -> None:
        self._path, self._vocab, self._rows = Path(path), vocab, 0
        if self._path.suffix != ".npy":
            raise InputError(f"save_logits must name an .npy file, not {path}")
        if not self._path.parent.is_dir():
            raise InputError(f"save_logits: the folder {self._path.parent} does not exist")

    def append(self, rows: Floats) -> None:
        if not len(rows):
            return
        shape = (self._rows + len(rows), self._vocab)
        try:
            with self._path.open("r+b" if self._rows else "wb") as file:
                if self._rows:
                    file.seek(0, 2)
                else:
                    self._write_header(file, (0, self._vocab))
                file.write(np.ascontiguousarray(rows, "<f4").data)
                file.seek(0)
                self._write_header(file, shape)
        except OSError as error:
            raise InputError(f"save_logits: cannot write {self._path}: {error.strerror}") from error
        self._rows = shape[0]

    @staticmethod
    def _write_header(file: object, shape: tuple[int, int]) -> None:
        # NumPy pads the header so that the first axis can grow in place.
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[arg-type]

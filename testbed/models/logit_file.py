"""Rows of logits on disk, for sampler benchmarks."""

from __future__ import annotations

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np

from testbed.core.errors import InputError
from testbed.core.overwriting import Made, checked_target, writing
from testbed.core.plan import Floats

_HEADER_BYTES = 128


class LogitFile:
    """A float32 `.npy` file that grows by rows and can be loaded after every `append`.

    An earlier file at the path is left alone until there is a row to replace it with.
    """

    def __init__(self, path: str | Path, vocab: int) -> None:
        self._path, self._vocab, self._rows = Path(path).expanduser(), vocab, 0
        if self._path.suffix != ".npy":
            raise InputError(f"save_logits must name an .npy file, not {path}")
        if not self._path.parent.is_dir():
            raise InputError(f"save_logits: the folder {self._path.parent} does not exist")
        if self._first_row() is None:
            checked_target(self._path, Made.LOGIT_FILE)

    def append(self, rows: Floats) -> None:
        if not len(rows):
            return
        # Version 0.1.0 left no mark in its files, but the same run repeats their first row.
        if not self._rows and self._first_row() != rows[0].tobytes():
            checked_target(self._path, Made.LOGIT_FILE)
        with writing(self._path), self._path.open("r+b" if self._rows else "wb") as file:
            file.seek(_HEADER_BYTES + 4 * self._rows * self._vocab)
            file.write(np.ascontiguousarray(rows, "<f4").data)
            self._rows += len(rows)
            file.seek(0)
            file.write(self._header())

    def _first_row(self) -> bytes | None:
        """Of an existing file with rows like ours."""
        with suppress(OSError, ValueError, EOFError):
            rows = (
                np.lib.format.open_memmap(self._path, "r") if self._path.is_file() else np.empty(0)
            )
            if rows.dtype == np.float32 and rows.shape[1:] == (self._vocab,):
                return rows[:1].tobytes()
        return None

    def _header(self) -> bytes:
        """NumPy's, with a comment that marks the file as ours."""
        fields = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._vocab)}
        magic = np.lib.format.magic(1, 0)
        size = _HEADER_BYTES - len(magic) - 2
        text = f"{fields} # decode-testbed".ljust(size - 1) + "\n"
        return magic + struct.pack("<H", size) + text.encode()

"""Text files as people save them: any common encoding, any line ending, gzipped or not."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from testbed.core.errors import InputError
from testbed.scenario import limits

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("testbed-cp1252", _as_windows_text)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever can go wrong with a file into an error that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {cause}") from None


@contextmanager
def _open_text(path: Path, max_bytes: int) -> Iterator[IO[str]]:
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a path")
    with reading(path), path.open("rb") as file:
        if path.stat().st_size > max_bytes:
            raise _too_large(path, max_bytes)
        raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        head = raw.peek(32)[:32]
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InputError(f"{path}: this is {what}")
        encoding = json.detect_encoding(head)  # any of UTF-8, -16 and -32, with or without a mark
        yield io.TextIOWrapper(raw, encoding, "testbed-cp1252" if "8" in encoding else "strict")


def _too_large(path: Path, max_bytes: int) -> InputError:
    return InputError(f"{path}: larger than the limit of {max_bytes // 2**20:,} MiB")


def read_text(path: Path, max_bytes: int) -> str:
    with _open_text(path, max_bytes) as file:
        text = file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise _too_large(path, max_bytes)
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """The lines of a file that may be too large to hold."""
    left = max_bytes
    with _open_text(path, left) as file:
        while text := file.read(min(2**16, limits.TRACE_LINE_BYTES)):
            *lines, start = text.split("\n")
            is_json = start.lstrip("\ufeff \t").startswith(("[", "{"))
            longest = limits.JSON_BYTES if is_json else limits.TRACE_LINE_BYTES
            rest = file.readline(longest)
            left -= len(text) + len(rest)
            if left < 0:
                raise _too_large(path, max_bytes)
            if len(rest) == longest:
                raise InputError(f"{path}: a line is over the limit of {longest // 2**20:,} MiB")
            yield from [line + "\n" for line in lines]
            if start or rest:
                yield start + rest

"""Files and folders that appear whole or not at all."""

import ctypes
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from testbed.core.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the place."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path}: cannot be written: {cause}") from None


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, content: str | bytes) -> None:
    partial = partial_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def swap_folders(new: Path, old: Path) -> None:
    """Give each folder the other's name; on Linux in one step."""
    with suppress(AttributeError, OSError, TypeError):
        here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
        if ctypes.CDLL(None).renameat2(here, bytes(new), here, bytes(old), exchange) == 0:
            return
    aside = old.with_name(f"{old.name}.{secrets.token_hex(4)}.earlier")
    old.rename(aside)
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)

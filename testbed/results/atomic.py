"""Files and folders that appear whole or not at all."""

import ctypes
import os
import secrets
from contextlib import suppress
from pathlib import Path

from testbed.core.overwriting import Made, checked_target, writing


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, content: str | bytes, kind: Made | None = None) -> None:
    """It replaces only a file of ours of this `kind`, or one that is the same."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if kind is None and path.is_file() and path.read_bytes() == data:
            return
    target = Path(os.path.realpath(checked_target(path, kind)))  # a link stays one
    partial = partial_name(target)
    try:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            sync(partial)
            partial.replace(target)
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

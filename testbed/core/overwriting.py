"""The rule of every writer: an existing file is replaced only if we made it.

We know our files by how they begin, so those of earlier versions count too.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

from testbed.core.errors import InputError

_HEAD_BYTES = 2**16
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory")


class Made(Enum):
    """Each kind of file that we write. For Parquet, the pattern is that of the column names."""

    REPORT = rb"<!DOCTYPE html>\n.*Content-Security-Policy.*<h1>decode-testbed report"
    PERFETTO_TRACE = rb'\{"displayTimeUnit":"ms","traceEvents":\[\n[^\n]*, track"'
    SUMMARY = rb'\{\s*"format_version": \d+,.*"backend"'
    CHUNK_TABLE = rb"id,submission,sample,.*cached_local_tokens"
    TRANSFER_TABLE = rb"replica,tier,direction,end_ms"
    SWEEP_MANIFEST = rb'\{\s*"format_version": \d+,\s*"vary"'
    SWEEP_TABLE = rb"([^\n]*,)?seeds,failed,[^\n]*error\r?\n|point,([^\n]*,)?seed,[^\n]*\berror\b"
    BENCHMARK_TABLE = rb"benchmark,subject,value,unit,[^\n]*cpu,gpu,software,date"
    SAMPLER_TABLE = rb"sampler,role,version,[^\n]*floor_us"
    LOGIT_FILE = rb"\x93NUMPY[^\n]*# decode-testbed"

    def recognises(self, path: Path) -> bool:
        try:
            return re.match(self.value, _head(path), re.DOTALL) is not None
        except (OSError, EOFError, ValueError, zlib.error):
            return False


def checked_target(out: str | os.PathLike[str], kind: Made | None) -> Path:
    """A path that is free, empty or holds a file of ours of this kind. Call it before the work."""
    path = Path(out).expanduser()
    with writing(path):
        if not path.exists():
            return path
        if not path.is_file():
            what = "a folder" if path.is_dir() else "no file"
            raise InputError(f"{path}: is {what}; name a file")
        if path.stat().st_size and not (kind and kind.recognises(path)):
            what = kind.name.lower().replace("_", " ") if kind else "file"
            raise InputError(
                f"{path}: exists, and is no {what} that testbed made; "
                "delete it, or name another place"
            )
    return path


def names_in(folder: Path) -> set[str]:
    """What a folder holds, without what a file manager leaves there."""
    return {path.name for path in folder.iterdir() if not _LITTER.fullmatch(path.name)}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the place."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path}: cannot be written: {cause}") from None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        return f"{','.join(pq.read_schema(path).names)}\n".encode()
    if head.startswith(b"\x1f\x8b"):
        with gzip.open(path) as file:
            return file.read(_HEAD_BYTES)
    return head

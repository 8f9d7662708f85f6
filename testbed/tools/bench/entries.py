"""The samplers that take part in a benchmark."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from testbed import backends
from testbed.adapters import samplers
from testbed.core.errors import BackendError, InputError
from testbed.sampling.outside import OutsideSampler

OURS, USER, PEER = "ours", "user", "peer"
_OURS = {False: ("cpu",), True: ("cupy", "numba-cuda")}
_PEERS = {
    False: ("transformers", "torch"),
    True: ("flashinfer", "flashinfer-logits", "flashinfer-cake", "vllm", "torch-cuda"),
}


class Entry(NamedTuple):
    role: str
    sampler: OutsideSampler


class Unsupported(Exception):
    """The sampler does not take what a cell asks for."""


class Wrong(Exception):
    """The sampler's output cannot be right, so it is not timed."""


def entries(
    on_gpu: bool,
    user: OutsideSampler | None = None,
    with_peers: bool = True,
    ours: Sequence[str] = (),
    peers: Sequence[str] = (),
    warn: Callable[[str], object] = print,
) -> list[Entry]:
    """Our back ends, the user's sampler and the peers: those named, or else all that run here."""
    for flag, names, known in ("--backend", ours, _OURS), ("--peer", peers, _PEERS):
        if unknown := [name for name in names if name not in known[on_gpu]]:
            place = "a GPU" if on_gpu else "the CPU"
            raise InputError(
                f"{flag} on {place} takes {', '.join(known[on_gpu])}, not {unknown[0]!r}"
            )
    found, arrays = [], _gpu_arrays() if on_gpu else "numpy"
    for name in ours or _OURS[on_gpu]:
        with contextlib.suppress(*() if ours else [BackendError]):
            if not on_gpu or not backends.get_gpu(name).simulated:
                found.append(Entry(OURS, _ours(name, arrays)))
    if user:
        found.append(Entry(USER, user))
    for name in (peers or _PEERS[on_gpu]) if with_peers else ():
        try:
            found.append(Entry(PEER, samplers.adapter(name)))
        except Exception as error:  # a broken install costs only that peer's figures
            if peers or not isinstance(error, BackendError):
                warn(f"{name} is left out: {error}")
    if not found:
        raise BackendError("no sampler runs on a GPU here")
    return found


def _gpu_arrays() -> str:
    for arrays in "torch-cuda", "cupy":
        with contextlib.suppress(BackendError):
            _ours("auto", arrays)
            return arrays
    raise BackendError("timing on a GPU needs one, and either CuPy or torch with CUDA")


def _ours(backend: str, arrays: str) -> OutsideSampler:
    return OutsideSampler(samplers.ours(backend, arrays), backend)

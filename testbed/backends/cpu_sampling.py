"""The sampler's CPU back end: lays a call out for the kernels and shares its rows among threads."""

import functools
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from kernels_numba.cpu import editing, sampling_batch
from kernels_numba.cpu.scanning import new_scratch
from testbed.core.sampling import Edits, SampleCall, SampleResult

_DTYPES = {"float32": editing.FLOAT32, "float16": editing.FLOAT16, "bfloat16": editing.BFLOAT16}
_LOGPROBS = {
    None: sampling_batch.NO_LOGPROBS,
    "raw": sampling_batch.RAW,
    "processed": sampling_batch.PROCESSED,
}
_EDIT_SETTINGS = [name for name in Edits.__slots__ if name in (sampling_batch.SETTINGS.names or ())]
# Waking a thread takes about as long as sampling from this many logits.
_LOGITS_A_THREAD = 1 << 18
_ROW_OVERHEAD = 2048

THREADS: int = numba.config.NUMBA_NUM_THREADS
_local = threading.local()


class CpuSampler:
    """Takes calls whose arrays are all on the host. Safe to share between threads."""

    def sample(self, call: SampleCall) -> SampleResult:
        out = _run(call, probs_width=0)
        cumulative = call.cumulative_logprobs
        return SampleResult(
            out.tokens,
            out.tokens >= 0,
            out.logprobs if call.logprobs else None,
            out.top_tokens if call.top_logprobs else None,
            out.top_logprobs if call.top_logprobs else None,
            None if cumulative is None else _flush(np.asarray(cumulative, "f4")) + out.logprobs,
            out.rounds if call.max_rounds else None,
        )

    def probs(self, call: SampleCall) -> np.ndarray:
        return _run(call, probs_width=call.vocab).probs


def _flush(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) < np.finfo(np.float32).smallest_normal, np.float32(0), values)


@functools.cache
def workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "testbed-sampler")


if hasattr(os, "register_at_fork"):  # a forked child has the pool but not its threads
    os.register_at_fork(after_in_child=workers.cache_clear)


def _run(call: SampleCall, probs_width: int) -> sampling_batch.Outputs:
    rows = call.rows
    logits = call.logits if call.logits.flags.aligned else call.logits.copy()
    batch = sampling_batch.Batch(
        logits.ctypes.data,
        logits.strides[0],
        logits.strides[1] // logits.itemsize,
        _DTYPES[call.dtype],
        call.vocab,
        call.joint,
        call.from_probs,
        call.edits is not None,
        call.uniforms is not None,
        _LOGPROBS[call.logprobs],
        call.max_rounds,
    )
    out = sampling_batch.Outputs(
        np.full(rows, -1, np.int32),
        np.zeros(rows, np.int32),
        np.full(rows, -np.inf, np.float32),
        np.full((rows, call.top_logprobs), -1, np.int32),
        np.full((rows, call.top_logprobs), -np.inf, np.float32),
        np.zeros((rows, probs_width), np.float32),
    )
    task = batch, _settings(call), _edit_lists(call.edits, rows), out, np.zeros(1, np.int64)
    threads = min(THREADS, rows, rows * (call.vocab + _ROW_OVERHEAD) // _LOGITS_A_THREAD)
    helpers = [workers().submit(_take_rows, *task) for _ in range(threads - 1)]
    try:
        _take_rows(*task)
    finally:  # the others read `logits` by its address
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return out


def _take_rows(batch: sampling_batch.Batch, *arrays: Any) -> None:
    if getattr(_local, "vocab", 0) < batch.vocab:
        _local.scratch, _local.vocab = new_scratch(batch.vocab), batch.vocab
    sampling_batch.sample_rows(batch, *arrays, _local.scratch)


def _settings(call: SampleCall) -> np.ndarray:
    settings = np.zeros(call.rows, sampling_batch.SETTINGS)
    numbers = np.arange(call.rows)
    settings["source"] = numbers if call.indices is None else call.indices
    for name in "temperature", "top_k", "top_p", "min_p", "position":
        settings[name] = getattr(call, name)
    if call.uniforms is not None:
        settings["uniform_bits"] = np.multiply(call.uniforms, 2.0**64)
    else:
        settings["seed"] = secrets.randbits(64) if call.seed is None else call.seed
        if not getattr(call.seed, "ndim", 0):
            settings["stream"] = numbers
    if call.edits is not None:
        for name in _EDIT_SETTINGS:
            settings[name] = getattr(call.edits, name)
    return settings


def _edit_lists(edits: Edits | None, rows: int) -> editing.EditLists:
    matrices = []
    for name in editing.EditLists._fields:
        matrix, dtype = getattr(edits, name, None), "f4" if name == "bias_values" else "i4"
        matrices.append(
            np.empty((rows, 0), dtype)
            if matrix is None
            else np.require(matrix, dtype, ["C", "A", "W"])
        )
    return editing.EditLists(*matrices)

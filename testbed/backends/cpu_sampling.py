"""The sampler's CPU back end: lays a call out for the kernels and shares its rows among threads."""

import contextlib
import functools
import os
import secrets
import threading
from typing import Any

import numba
import numpy as np

from kernels_numba.cpu import editing, sampling, sampling_batch
from kernels_numba.cpu.scanning import new_scratch
from testbed.core.sampling import Drafts, Edits, SampleCall, SampleResult, VerifyResult

_DTYPES = {"float32": editing.FLOAT32, "float16": editing.FLOAT16, "bfloat16": editing.BFLOAT16}
_LOGPROBS = {
    None: sampling_batch.NO_LOGPROBS,
    "raw": sampling_batch.RAW,
    "processed": sampling_batch.PROCESSED,
}
_EDIT_SETTINGS = [name for name in Edits.__slots__ if name in (sampling_batch.SETTINGS.names or ())]
_NO_SOURCE = sampling_batch.Source(0, 0, 0, 0, 0)
_NO_INTEGERS = np.empty((0, 0), np.int32)
_NO_EDITS = editing.EditLists(
    *(
        np.empty((0, 0), "f4" if name == "bias_values" else "i4")
        for name in editing.EditLists._fields
    )
)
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

    def verify(self, call: SampleCall) -> VerifyResult:
        out, shape = _run(call, probs_width=0), (call.rows, call.logits.shape[1])
        tokens, logprobs = out.tokens.reshape(shape), out.logprobs.reshape(shape)
        top = [x.reshape(*shape, call.top_logprobs) for x in (out.top_tokens, out.top_logprobs)]
        failed, sums = out.counts == 0, call.cumulative_logprobs
        if failed.any():  # its earlier places have been written
            tokens[failed] = top[0][failed] = -1
            logprobs[failed] = top[1][failed] = -np.inf
        if sums is not None:
            sums = _flush(np.asarray(sums, "f4")) + logprobs[:, 0]
            for place in range(1, shape[1]):
                sums = np.where(place < out.counts, _flush(sums) + logprobs[:, place], sums)
        return VerifyResult(
            tokens,
            out.counts,
            ~failed,
            logprobs if call.logprobs else None,
            top[0] if call.top_logprobs else None,
            top[1] if call.top_logprobs else None,
            sums,
        )


def _flush(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) < np.finfo(np.float32).smallest_normal, np.float32(0), values)


@functools.cache
def workers() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # which fails once the main thread has ended

    return ThreadPoolExecutor(THREADS, "testbed-sampler")


if hasattr(os, "register_at_fork"):  # a forked child has the pool but not its threads
    os.register_at_fork(after_in_child=workers.cache_clear)


def _run(call: SampleCall, probs_width: int) -> sampling_batch.Outputs:
    rows, drafts = call.rows, call.drafts
    places = 1 if drafts is None else call.logits.shape[1]
    logits, settings = _aligned(call.logits), _settings(call)
    draft_logits, draft_source, draft_tokens = None, _NO_SOURCE, _NO_INTEGERS
    if drafts is not None:
        draft_tokens, settings["drafts"] = _draft_tokens(drafts)
        if drafts.logits is not None:
            draft_logits = _aligned(drafts.logits)
            draft_source = _source(draft_logits, drafts.dtype)
    batch = sampling_batch.Batch(
        _source(logits, call.dtype),
        draft_source,
        call.vocab,
        places,
        sampling.JOINT if call.joint else sampling.MIN_P_FIRST * call.min_p_first,
        call.from_probs,
        call.edits is not None,
        call.uniforms is not None,
        _LOGPROBS[call.logprobs],
        call.max_rounds,
    )
    lines = rows * places
    out = sampling_batch.Outputs(
        np.zeros(rows, np.int32),
        np.full(lines, -1, np.int32),
        np.zeros(lines, np.int32),
        np.full(lines, -np.inf, np.float32),
        np.full((lines, call.top_logprobs), -1, np.int32),
        np.full((lines, call.top_logprobs), -np.inf, np.float32),
        np.zeros((lines, probs_width), np.float32),
    )
    if call.edits is None:
        lists = _NO_EDITS._replace(allowed_bitmask=_NO_INTEGERS.reshape(lines, 0))
    else:
        lists = _edit_lists(call.edits, rows, places)
    if call.edits is not None and places > 1:
        lists = lists._replace(history=_grown(lists.history, settings["history_len"], draft_tokens))
    task = batch, settings, lists, draft_tokens, out, np.zeros(1, np.int64)
    threads = min(THREADS, rows, lines * (call.vocab + _ROW_OVERHEAD) // _LOGITS_A_THREAD)
    helpers = []
    if threads > 1:
        with contextlib.suppress(RuntimeError):  # Python is ending: this thread takes every row
            for _ in range(threads - 1):
                helpers.append(workers().submit(_take_rows, *task))
    try:
        _take_rows(*task)
    finally:  # the others read the logits by their address
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return out


def _aligned(array: np.ndarray) -> np.ndarray:
    return array if array.flags.aligned else array.copy()


def _source(logits: np.ndarray, dtype: str) -> sampling_batch.Source:
    strides = logits.strides
    return sampling_batch.Source(
        logits.ctypes.data, strides[0], strides[-2], strides[-1] // logits.itemsize, _DTYPES[dtype]
    )


def _take_rows(batch: sampling_batch.Batch, settings: Any, lists: Any, *arrays: Any) -> None:
    size = max(batch.vocab, lists.history.shape[1])
    if getattr(_local, "size", 0) < size:  # memory that is never touched costs nothing
        _local.scratch, _local.size = (new_scratch(size), new_scratch(size)), size
    sampling_batch.sample_rows(batch, settings, lists, *arrays, *_local.scratch)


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


def _dense(matrix: np.ndarray, dtype: Any = "i4") -> np.ndarray:
    """In the one form for which the kernel is compiled."""
    return np.require(matrix, dtype, ["C", "A", "W"])


def _draft_tokens(drafts: Drafts) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and how many of each row's count."""
    listed = np.logical_and.accumulate(drafts.tokens >= 0, axis=1).sum(1)
    return _dense(drafts.tokens), np.minimum(listed, drafts.length)


def _edit_lists(edits: Edits, rows: int, places: int) -> editing.EditLists:
    matrices = []
    for name, unused in zip(editing.EditLists._fields, _NO_EDITS, strict=True):
        matrix, lines = getattr(edits, name), rows * (places if name == "allowed_bitmask" else 1)
        if matrix is None:
            matrices.append(unused.reshape(lines, 0))
        else:
            matrices.append(_dense(matrix, unused.dtype).reshape(lines, matrix.shape[-1]))
    return editing.EditLists(*matrices)


def _grown(history: np.ndarray, lengths: np.ndarray, draft_tokens: np.ndarray) -> np.ndarray:
    """Each row's history with its drafts after it."""
    grown = np.concatenate([history, draft_tokens], axis=1)
    np.put_along_axis(grown, lengths[:, None] + np.arange(draft_tokens.shape[1]), draft_tokens, 1)
    return _dense(grown)

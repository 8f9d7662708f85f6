"""Rows made to take each path of the GPU kernels, which must all end at the CPU's token."""

import numpy as np
import pytest

import testbed
from testbed.backends import get_gpu, sampler_geometry
from tests.support.sampling import (
    assert_same_bits,
    awkward_rows,
    mixed_edits,
    mixed_filters,
    mixed_step,
)

VOCAB = 9000  # more than can be listed


def crowded(rng):
    """Distinct logits in so narrow a range that one level holds them all."""
    return 5 + 1e-4 * rng.standard_normal(VOCAB)


PATHS = {
    "few": (lambda rng: 3 * rng.standard_normal(VOCAB), {"top_k": 20, "top_p": 0.9}),
    "listed": (lambda rng: rng.standard_normal(VOCAB), {"top_k": 200, "top_p": 0.9}),
    "listed_ties": (lambda rng: rng.standard_normal(VOCAB).round(), {"top_k": 200}),
    "wider_nucleus": (lambda rng: -1.3 * np.log(np.arange(VOCAB) + 1), {"top_p": 0.97}),
    "guessed_band": (lambda rng: rng.standard_normal(VOCAB), {"top_p": 0.95}),
    "band_of_ties": (lambda rng: np.zeros(VOCAB), {"top_k": 7000, "top_p": 0.77}),
    "largest_ties": (lambda rng: np.full(VOCAB, np.finfo(np.float32).max), {"top_p": 0.77}),
    "exact_bins": (crowded, {"top_k": 6000, "top_p": 0.6}),
    "never_reached": (lambda rng: rng.integers(0, 2, VOCAB) * -99.0, {"top_k": 8000}),
    "min_p_first": (
        lambda rng: rng.standard_normal(VOCAB),
        {"top_p": 0.9, "min_p": 0.01, "filter_order": "min_p_first"},
    ),
    "greedy_ties": (lambda rng: rng.integers(0, 999, VOCAB), {"temperature": 0}),
    "min_p_last": (lambda rng: rng.standard_normal(VOCAB), {"top_k": 8000, "min_p": 0.01}),
}


@pytest.mark.parametrize("path", PATHS)
def test_each_path_agrees_with_the_cpu(gpu_backend, rng, path):
    make, filters = PATHS[path]
    logits = make(rng).astype(np.float32)[None]
    for lines in (2, 200) if gpu_backend.real else (1,):  # in clusters, and two to a multiprocessor
        given = filters | {"seed": 3, "indices": np.zeros(lines, np.int32)}
        expected = testbed.sample(logits, backend="cpu", **given)
        assert_same_bits(testbed.sample(logits, backend=gpu_backend, **given), expected)


@pytest.mark.parametrize("blocks", [1, 2, 3, 4, 7, 16])
def test_the_cluster_size_changes_nothing(quick, backend, rng, blocks, monkeypatch):
    if backend == "cpu" or blocks > get_gpu(backend).max_cluster:
        pytest.skip("no clusters of that size")
    logits = awkward_rows(rng, 20_000)
    arguments = mixed_filters(rng, len(logits), 20_000) | {"logprobs": "raw", "top_logprobs": 5}
    monkeypatch.setattr(sampler_geometry, "is_crowded", lambda *_: False)
    monkeypatch.setattr(sampler_geometry, "cluster_size", lambda *_: blocks)
    expected = testbed.sample(logits, seed=1, backend="cpu", **arguments)
    assert_same_bits(quick(logits, seed=1, **arguments), expected)
    greedy = testbed.sample(logits, temperature=0, backend="cpu")
    assert_same_bits(quick(logits, temperature=0), greedy)
    step = mixed_step(rng, 4, 1, 9000) | {"logprobs": "processed", "top_logprobs": 40}
    assert_same_bits(quick.verify(**step), testbed.verify(**step, backend="cpu"))


@pytest.mark.parametrize("logprobs", ["raw", "processed"])
@pytest.mark.parametrize("length", [3000, 30_000])  # the second has too many for shared memory
def test_long_histories_agree_with_the_cpu(quick, rng, length, logprobs):
    vocab = 300_000 if length == 3000 else 40_000  # more than is edited at a time, and less
    logits = awkward_rows(rng, vocab)[[0, 3, 6]]
    arguments = mixed_edits(rng, 3, vocab) | {
        "history": (vocab ** rng.random((3, length)) ** 0.3).astype(np.int64) - 1,
        "history_len": [length, length - 700, 0],
        "prompt_len": [length // 2, 0, 0],
        "repetition_penalty": [1.3, 0.7, 1],
        "no_repeat_ngram_size": [2, 0, 0],
        "top_k": [50, 0, 0],
        "top_p": [1, 0.9, 1],
        "seed": 5,
        "logprobs": logprobs,
        "top_logprobs": 12,
    }
    assert_same_bits(quick(logits, **arguments), testbed.sample(logits, backend="cpu", **arguments))


def test_a_gpu_with_little_shared_memory_takes_a_real_vocabulary(quick, backend, rng, monkeypatch):
    if backend == "cpu":
        pytest.skip("it has no shared memory")
    monkeypatch.setattr(get_gpu(backend), "max_shared", 64 * 1024)  # a T4's
    logits = awkward_rows(rng, 128_256)[[0, 3]]
    arguments = {"history": rng.integers(128_256, size=(2, 9000)), "presence_penalty": 2.0}
    arguments |= {"top_k": [50, 0], "top_p": 0.9, "seed": 1, "logprobs": "raw", "top_logprobs": 3}
    assert_same_bits(quick(logits, **arguments), testbed.sample(logits, backend="cpu", **arguments))
    with pytest.raises(testbed.BackendError, match="this GPU has 64 KiB"):
        quick(np.zeros((1, 1 << 20), np.float32))


def test_the_largest_vocabulary(quick, backend, rng):
    logits = rng.standard_normal((1, 1 << 21), np.float32)
    logits[0, -1] = 9
    arguments = {"indices": [0, 0, 0], "temperature": [0, 1, 1], "top_k": [0, 0, 40], "seed": 2}
    result = quick(logits, **arguments)
    assert result.tokens[0] == (1 << 21) - 1
    assert_same_bits(result, testbed.sample(logits, backend="cpu", **arguments))


@pytest.mark.parametrize("scalars", [{"top_k": -1, "seed": 2**64 - 1}, {"seed": -(2**63)}])
def test_scalars_at_the_ends_of_64_bits(gpu_backend, rng, scalars):
    logits = rng.standard_normal((1, 300), np.float32)
    scalars = scalars | {"position": 2**63 - 1}
    expected = testbed.sample(logits, backend="cpu", **scalars)
    assert_same_bits(testbed.sample(logits, backend=gpu_backend, **scalars), expected)

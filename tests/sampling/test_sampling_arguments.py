"""The forms that arguments may take, and the errors for the rest."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import testbed
from tests.support.sampling import INF, NAN, assert_same_bits, mixed_edits, mixed_filters

LOGITS = np.arange(80, dtype=np.float32).reshape(2, 40) % 7
HISTORY = {"history": [[1, 2], [3]]}


@pytest.mark.parametrize(
    ("name", "values", "others"),
    [
        ("temperature", [-1, -1e-7, 2e6, NAN, INF, 1e39, 10**400, [1, -1], [1] * 3, [[1, 1]]], {}),
        ("top_k", [-2, [0, -2], np.array([1]), -(2**70)], {}),
        ("top_p", [-1e-9, 1.01, NAN, np.array([0.5, -1])], {}),
        ("min_p", [-0.1, 1.5, NAN], {}),
        ("seed", [2**64, -(2**63) - 1, [1, 2**64], [1]], {}),
        ("position", [-1, 2**63, np.array([0, 2**63], np.uint64)], {}),
        ("uniforms", [1, 1.0, -1e-9, NAN, [0.5]], {}),
        ("uniforms", [0.5], {"algorithm": "rejection"}),
        ("indices", [[2], [-1], 0, [[0]], [2**70]], {}),
        ("filter_order", ["top_p_first", None, 1], {}),
        ("logprobs", ["both", True, 5], {}),
        ("backend", ["gpu", None, []], {}),
        ("algorithm", ["gumbel"], {}),
        ("max_rounds", [0, 10**6], {}),
        ("top_logprobs", [-1, 10**6], {"logprobs": "raw"}),
        ("top_logprobs", [1], {}),
        ("cumulative_logprobs", [0.0], {}),
        ("cumulative_logprobs", [NAN, INF], {"logprobs": "raw"}),
        ("logit_bias", [{40: 1}, {-1: 1}, {-2: 1}, {1: NAN}, {1: INF}, [{}], ([1, 1], [2, 3])], {}),
        ("logit_bias", [([1, 2], [2]), ([[1, 2], [3]], [[1], [2, 3]]), [{1: 1}, {2**70: 1}]], {}),
        ("history", [[[40], [0]], [[-1], [0]], [[0]], np.zeros((2, 1, 1), int)], {}),
        ("history_len", [2, -1], HISTORY),
        ("prompt_len", [2, -1], HISTORY),
        ("repetition_penalty", [0, -1, INF], HISTORY),
        ("presence_penalty", [NAN, INF], HISTORY),
        ("frequency_penalty", [-INF], HISTORY),
        ("no_repeat_ngram_size", [-1], HISTORY),
        ("repetition_penalty", [1.2], {}),
        ("min_tokens", [1], HISTORY),
        ("end_tokens", [[40], [-2], [[1]] * 3], {}),
        ("allowed_bitmask", [[1], np.zeros((2, 40), np.int32), [2**31, 0], [[1, 1], [1]]], {}),
        (
            "bad_words",
            [[[40]], [[-1]], [[1, -1, 2]], [[[]], [[1]]], [[[1]]] * 3, np.ones(2, int)],
            {},
        ),
        ("temperature", [0.5, 0], {"from_probs": True}),
        ("logit_bias", [{1: 1}], {"from_probs": True}),
    ],
)
def test_a_bad_value_is_named(name, values, others):
    for value in values:
        with pytest.raises(ValueError, match=name):
            testbed.sample(LOGITS, **{name: value}, **others)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", ["1", None, True, 1j, np.array([True, True]), [1, None]]),
        ("top_k", [2.0, 0.0, False, np.array([2.0, 2.0])]),
        ("seed", [1.0, "1"]),
        ("position", [0.5]),
        ("uniforms", [np.zeros(2, np.float32), np.zeros(2, int)]),
        ("indices", [[0.0], np.ones(2, bool)]),
        ("top_logprobs", [[1, 1], 1.0]),
        ("logit_bias", [np.zeros(40), {"1": 1}, {1: "a"}, 3]),
        ("history", ["text", [[0.5], [1]], 3, [1, [2]]]),
        ("allowed_bitmask", [np.ones((2, 2), bool)]),
        ("bad_words", ["no", [5, 5], 5, [[0.5]], [["no"]]]),
        ("top_k", [np.ma.array([1, 2], mask=[0, 1]), [1, np.ma.masked]]),
        ("history", [np.ma.array([[1], [2]], mask=[0, 1]), [[1], np.ma.array([2], mask=[1])]]),
        ("allowed_bitmask", [np.ma.array(np.ones((2, 2), np.uint32), mask=np.eye(2))]),
        ("from_probs", ["no", 1]),
        ("topk", [5]),
    ],
)
def test_a_bad_type_is_named(name, values):
    for value in values:
        with pytest.raises(TypeError, match=name):
            testbed.sample(LOGITS, **{name: value})


@pytest.mark.parametrize(
    "logits",
    [
        LOGITS.tolist(),
        LOGITS.astype(float),
        LOGITS.astype(">f4"),
        LOGITS[0],
        LOGITS[:, :0],
        np.broadcast_to(LOGITS[0, 0], (1, 2**21 + 1)),
    ],
)
def test_bad_logits_are_named(logits):
    with pytest.raises((TypeError, ValueError), match="logits"):
        testbed.sample(logits)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"temperature": 1e-6}, {"temperature": np.full(2, 1e-6, np.float32)}),
        ({"temperature": 1e-60}, {"temperature": 0}),
        ({"top_p": 1 + 1e-9}, {}),
        ({"top_k": np.uint8(3)}, {"top_k": np.array([3, 0, 3], np.int16)[::2]}),
        ({"top_k": np.full(2, 2**63, np.uint64)}, {"top_k": [-1, 2**80]}),
        ({"seed": -1}, {"seed": np.uint64(2**64 - 1)}),
        ({"seed": np.array([-1, 2], np.int32)}, {"seed": (2**64 - 1, 2)}),
        ({"logit_bias": [{3: 9}, None]}, {"logit_bias": ([[3, -1], [-1, -1]], [[9, 5], [5, 5]])}),
        ({"logit_bias": {}}, {"history": []}),
        ({"history": [[], []], "presence_penalty": 1}, {}),
        (
            {"history": [(6, 6), np.array([2])], "presence_penalty": 9},
            {"history": [[6, 6, 99], [2, -5, 0]], "history_len": [2, 1], "presence_penalty": 9},
        ),
        (
            {"history": [], "min_tokens": 1, "end_tokens": {6, 13}},
            {"allowed_bitmask": np.array([2**32 - 1 - 2**6 - 2**13, 255], np.uint32)},
        ),
    ],
)
def test_spellings_of_one_call_agree(first, second):
    shared = {"seed": 1, "logprobs": "processed", "top_logprobs": 40}
    assert_same_bits(*(testbed.sample(LOGITS, **shared | each) for each in (first, second)))


def test_read_only_and_unaligned_arrays(rng):
    parameters = mixed_filters(rng, 2, 40) | mixed_edits(rng, 2, 40) | {"seed": 1}
    expected = testbed.sample(LOGITS, **parameters)
    for value in parameters.values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    logits = np.frombuffer(b"\0" + LOGITS.tobytes(), np.float32, offset=1).reshape(2, 40)
    assert_same_bits(testbed.sample(logits, **parameters), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_in_gives_torch_out(dtype):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(LOGITS, dtype=getattr(torch, dtype), requires_grad=True)
    top_p = torch.tensor([0.5, 0.75], dtype=torch.bfloat16)
    out = testbed.sample(logits, top_p=top_p, seed=torch.tensor([1, 2]), logprobs="raw")
    expected = testbed.sample(LOGITS, top_p=[0.5, 0.75], seed=[1, 2], logprobs="raw")
    assert (out.tokens.dtype, out.ok.dtype) == (torch.int32, torch.bool)
    assert out.tokens.tolist() == expected.tokens.tolist()
    assert out.logprobs.tolist() == expected.logprobs.tolist()
    assert torch.equal(testbed.probs(logits), torch.tensor(testbed.probs(LOGITS)))


def test_a_sampler_sees_changes_to_its_arrays(sampler, backend):
    positions = np.zeros(2, int)
    fixed = testbed.Sampler(backend, seed=1, position=positions, top_k=1)
    fixed(LOGITS)
    positions += 5
    assert_same_bits(fixed(LOGITS, top_k=0), sampler(LOGITS, seed=1, position=5))
    positions[0] = -1
    with pytest.raises(ValueError, match="position"):
        fixed(LOGITS)


def test_threads_can_share_the_cpu_sampler(rng):
    logits = rng.standard_normal((16, 40_000), np.float32)

    def tokens(seed):
        return testbed.sample(logits, top_p=0.9, seed=seed).tokens.tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokens, range(8))) == list(map(tokens, range(8)))


def test_a_host_call_imports_no_gpu_library_and_survives_a_fork():
    program = """
import os, sys, numpy, testbed
logits = numpy.zeros((32, 50_000), "f4")
tokens = testbed.sample(logits, seed=1).tokens
assert not {"torch", "cupy", "numba.cuda"} & set(sys.modules)
if os.fork() == 0:
    os._exit(int((testbed.sample(logits, seed=1).tokens != tokens).any()))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_out_is_overwritten_whole_or_not_at_all(rng):
    logits, sampler = rng.standard_normal((4, 99), np.float32), testbed.Sampler("cpu", seed=1)
    out, expected = sampler(logits), sampler(logits, position=1).tokens.tolist()
    assert out.tokens.tolist() != expected
    assert sampler(logits, position=1, out=out) is out
    assert out.tokens.tolist() == expected
    with pytest.raises(ValueError, match=r"out\.logprobs must be numpy float32 .* not None"):
        sampler(logits, logprobs="raw", out=out)
    with pytest.raises(TypeError, match="out must be an earlier result"):
        sampler(logits, out=out.tokens)
    assert out.tokens.tolist() == expected

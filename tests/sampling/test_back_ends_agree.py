"""Random calls with every feature give the same bits on a GPU as on the CPU.

TESTBED_AGREE_INPUTS sets how many inputs a real GPU gets. Run with -s to see how much was compared.
"""

import functools
import importlib.util
import os

import numpy as np
import pytest

import testbed
from testbed.sampling import SampleResult
from testbed.sampling.arrays import from_numpy, library_of, narrow, to_numbers
from tests.support.sampling import INF, NAN, assert_same_bits, awkward_rows, mixed_step

torch = pytest.importorskip("torch")

# Each group of parameters is in a call or not, so that every way through the kernels is taken.
GROUPS = [
    ["temperature"],
    ["top_k"],
    ["top_p"],
    ["min_p"],
    ["logit_bias"],
    ["allowed_bitmask"],
    ["bad_words"],
    ["repetition_penalty"],
    ["presence_penalty", "frequency_penalty"],
    ["no_repeat_ngram_size"],
    ["min_tokens", "end_tokens"],
    ["draft_logits"],
    ["draft_len"],
]
HISTORY = ["history", "history_len", "prompt_len"]
# A vocabulary and a type. They are few, since each may compile a kernel.
LARGE = [(151_936, "bfloat16"), (4096, "bfloat16"), (50_257, "float32"), (333, "float32")]


@functools.cache
def odd_rows(vocab):
    return awkward_rows(np.random.default_rng(vocab), vocab)


def random_call(rng, vocab, most_logits):
    """A method of `Sampler`, and its arguments in float32."""
    k = rng.choice([0, 0, 0, 1, 4])
    rows = int(min(rng.choice([1, 3, 16, 70, 300]), max(1, most_logits // (vocab * (k + 1)))))
    given = mixed_step(rng, rows, k, vocab)
    logits = given["logits"].reshape(-1, vocab)
    odd = rng.random(len(logits)) < 0.3
    logits[odd] = rng.choice(odd_rows(vocab), odd.sum())
    logits[rng.random(len(logits)) < 0.01, rng.integers(vocab)] = rng.choice([NAN, INF])
    if rng.random() < 0.3:  # a long history, in which the best tokens recur
        length = rng.choice([300, 5000])
        history = (vocab ** rng.random((rows, length))).astype(np.int32) - 1
        history[:, ::50] = given["logits"][:, :1].argmax(-1)
        given["history"], given["history_len"] = history, rng.integers(24, length + 1, rows)
    if rng.random() < 0.2:
        given["allowed_bitmask"] *= rng.random(given["allowed_bitmask"].shape) < 0.01
    for group in GROUPS:
        if rng.random() < 0.55:
            given = {name: x for name, x in given.items() if name not in group}
    if not any(
        "penalty" in name or name in ("no_repeat_ngram_size", "min_tokens") for name in given
    ):
        given = {name: x for name, x in given.items() if name not in HISTORY}
    given["filter_order"] = str(rng.choice(["top_k_first", "joint", "min_p_first"]))
    if rng.random() < 0.2:
        given["seed"] = 7
    if rng.random() < 0.5:
        given |= {"logprobs": str(rng.choice(["raw", "processed"])), "cumulative_logprobs": -2.5}
        given["top_logprobs"] = int(rng.choice([0, 0, 5, 20, 200]))
    if k:
        return "verify", given
    given = {name: x for name, x in given.items() if not name.startswith("draft_")}
    given |= {name: given[name][:, 0] for name in ("logits", "allowed_bitmask") if name in given}
    return "probs" if rng.random() < 0.1 else "sample", given


def placed(given, dtype, device):
    def place(name, value):
        if name.endswith("logits"):
            return from_numpy(narrow(value, dtype), "torch", device, dtype)
        return from_numpy(value, "torch", device) if library_of(value.__class__) else value

    return {name: place(name, value) for name, value in given.items()}


def on_the_host(result):
    if library_of(result.__class__):
        return SampleResult(to_numbers(result), None)
    return result._make(x if x is None else to_numbers(x) for x in result)


def compare(backends, inputs, draws, sizes, most_logits, device):
    """Each input is drawn from at several positions."""
    tokens = 0
    for number in range(inputs):
        vocab, dtype = sizes[number % len(sizes)]
        method, given = random_call(np.random.default_rng(number), vocab, most_logits)
        function, here, there = (
            getattr(testbed, method),
            *(placed(given, dtype, x) for x in (-1, device)),
        )
        for _ in range(1 if method == "probs" else draws):
            here["position"], there["position"] = here["position"] + 5, there["position"] + 5
            wanted = on_the_host(function(**here))
            tokens += 0 if method == "probs" else int((wanted.tokens >= 0).sum())
            for backend in backends:
                try:
                    assert_same_bits(on_the_host(function(**there, backend=backend)), wanted)
                except AssertionError as error:
                    call = f"{method} of {given['logits'].shape} with {sorted(given)}"
                    error.add_note(f"{backend}, input {number}: {call}")
                    raise
    print(f"{', '.join(backends)}: {tokens:,} tokens from {inputs} inputs equal the CPU's")
    return tokens


@pytest.mark.gpu
def test_many_large_calls():
    device = 0 if torch.cuda.is_available() else -1
    backends = [x for x in ("cupy", "numba-cuda") if importlib.util.find_spec(x.replace("-", "_"))]
    inputs = int(os.environ.get("TESTBED_AGREE_INPUTS", 160))
    assert compare(backends, inputs, 12, LARGE, 5_000_000, device) > inputs


def test_small_calls(quick):
    if quick.backend == "cpu":
        pytest.skip("it is the standard")
    assert compare([quick.backend], 30, 1, [(333, "float32")], 8000, -1) > 30

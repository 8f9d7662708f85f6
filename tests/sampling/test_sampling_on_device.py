"""What an engine relies on when its tensors are already on the GPU."""

import numpy as np
import pytest

import testbed
from testbed.sampling import flashinfer
from tests.support.sampling import assert_same_bits, awkward_rows, mixed_edits, mixed_filters

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
BUSY_CYCLES = 400_000_000  # a fifth of a second


def on_gpu(arguments):
    return {
        name: torch.from_numpy(value).cuda() if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def on_host(result):
    return type(result)(*(field if field is None else field.cpu().numpy() for field in result))


def batch(rng, vocab=5000):
    logits = awkward_rows(rng, vocab)
    rows = len(logits)
    streams = {"seed": rng.integers(0, 2**63, rows), "position": rng.integers(0, 99, rows)}
    return {"logits": logits} | mixed_filters(rng, rows, vocab) | streams


def test_torch_and_cupy_get_their_own_arrays_back(gpu_backend, rng):
    cupy = pytest.importorskip("cupy")
    given = batch(rng) | {"logprobs": "processed", "top_logprobs": 3}
    expected = testbed.sample(**given, backend="cpu")
    assert_same_bits(on_host(testbed.sample(**on_gpu(given), backend=gpu_backend)), expected)
    arrays = {k: cupy.asarray(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    result = testbed.sample(**arrays, backend=gpu_backend)
    assert isinstance(result.tokens, cupy.ndarray)
    assert_same_bits(type(result)(*(x if x is None else x.get() for x in result)), expected)
    del arrays["logprobs"], arrays["top_logprobs"]
    logits = arrays.pop("logits")
    assert testbed.Sampler(gpu_backend, **arrays)(logits).tokens.tolist() == list(expected.tokens)


def test_parameters_of_any_dtype_and_stride(gpu_backend, rng):
    logits = torch.from_numpy(awkward_rows(rng, 3000)).cuda()
    rows = len(logits)
    given = {
        "temperature": torch.linspace(0.5, 2, 2 * rows).bfloat16()[::2],
        "top_p": torch.linspace(0.3, 1, rows).half(),
        "min_p": torch.tensor(0.001, dtype=torch.float64),
        "top_k": torch.arange(rows, dtype=torch.int32) * 9,
        "seed": -torch.arange(rows, dtype=torch.int32),
    }
    expected = testbed.sample(logits.cpu().numpy(), **given, backend="cpu")
    given = {name: value.cuda() for name, value in given.items()}
    given["temperature"] = given["temperature"].repeat_interleave(3)[::3]
    by_column = logits.t().contiguous().t()
    assert_same_bits(on_host(testbed.sample(by_column, **given, backend=gpu_backend)), expected)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 1.0, -1.0),
        ("temperature", 1.0, np.nan),
        ("top_k", 3, -2),
        ("top_p", 0.5, -0.1),
        ("min_p", 0.5, 1.5),
        ("position", 1, -1),
        ("uniforms", 0.5, 1.0),
        ("indices", 0, 3),
        ("indices", 0, -1),
        ("history_len", 2, 3),
        ("repetition_penalty", 1.2, 0.0),
        ("history", [1, 2], [1, 9000]),
    ],
)
def test_a_bad_value_on_the_device_fails_its_row(gpu_backend, name, good, bad):
    given = {"history": [[1, 2]] * 3} if name in ("history_len", "repetition_penalty") else {}
    given |= on_gpu({name: np.array([good, bad, good])})
    result = testbed.sample(torch.zeros(3, 9000).cuda(), **given, backend=gpu_backend)
    assert result.ok.tolist() == [True, False, True]
    assert result.tokens[1] == -1


def test_a_call_runs_on_the_callers_stream_and_does_not_wait(gpu_backend, rng):
    given = batch(rng)
    expected = testbed.sample(**given, backend="cpu").tokens
    given = on_gpu(given)
    source = given.pop("logits")
    sampler, stream = testbed.Sampler(gpu_backend, **given), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        logits = torch.zeros_like(source)
        sampler(logits), logits.copy_(logits.clone()), torch.cuda._sleep(1)  # loads the kernels
        torch.cuda._sleep(BUSY_CYCLES)
        logits.copy_(source)
        results = sampler(logits), testbed.sample(logits, **given, backend=gpu_backend)
        assert not stream.query()
    stream.synchronize()
    for result in results:
        np.testing.assert_array_equal(result.tokens.cpu(), expected)


@pytest.mark.parametrize("edited", [False, True])
def test_two_streams_share_a_sampler(gpu_backend, rng, edited):
    given = batch(rng, 50_000)
    inputs = [given.pop("logits"), awkward_rows(rng, 50_000)[::-1].copy()]
    if edited:
        given |= mixed_edits(rng, len(inputs[0]), 50_000)
    expected = [testbed.sample(logits, **given, backend="cpu").tokens for logits in inputs]
    if edited:
        given["allowed_bitmask"] = given["allowed_bitmask"].astype(np.int32)
    sampler = testbed.Sampler(gpu_backend, **on_gpu(given))
    inputs = [torch.from_numpy(logits).cuda() for logits in inputs]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(sampler(inputs[turn % 2]).tokens)
    torch.cuda.synchronize()
    for turn, tokens in enumerate(results):
        np.testing.assert_array_equal(tokens.cpu(), expected[turn % 2])


@pytest.mark.parametrize("logprobs", [None, "raw"])
def test_out_is_overwritten_in_place(gpu_backend, rng, logprobs):
    given = on_gpu(batch(rng)) | {"logprobs": logprobs}
    logits = given.pop("logits")
    sampler = testbed.Sampler(gpu_backend, **given)
    first = sampler(logits)
    spaced = first._replace(tokens=first.tokens.repeat(2)[::2])
    for out in first, spaced, first:
        given["position"] += 1
        assert sampler(logits, out=out) is out
        assert_same_bits(on_host(out), on_host(testbed.sample(logits, **given, backend="cpu")))
    with pytest.raises(ValueError, match=r"out\.tokens must be torch int32 of shape"):
        sampler(logits, out=first._replace(tokens=first.tokens[1:]))


def test_a_sampler_follows_the_alignment_of_each_call(gpu_backend, rng):
    memory = torch.from_numpy(rng.standard_normal(4 * 4096 + 4, np.float32)).cuda()
    sampler = testbed.Sampler(gpu_backend, top_k=9, seed=1)
    for start in 0, 1, 4, 2:
        logits = memory[start : start + 4 * 4096].view(4, 4096)
        expected = testbed.sample(logits, top_k=9, seed=1, backend="cpu")
        assert_same_bits(on_host(sampler(logits)), on_host(expected))


def test_graph_replays_follow_new_seeds_and_positions(gpu_backend, rng):
    given = on_gpu(batch(rng)) | {"logprobs": "raw"}
    testbed.sample(**given, backend=gpu_backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = testbed.sample(**given, backend=gpu_backend)
    seen = set()
    for name in "position", "seed", "position":
        given[name] += 1
        graph.replay()
        assert_same_bits(on_host(result), on_host(testbed.sample(**given, backend="cpu")))
        seen.add(tuple(result.tokens.tolist()))
    assert len(seen) == 3


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("given", "cause"), [({}, "seed=None"), ({"seed": [1, 2]}, "seed is on the host")]
)
def test_what_a_graph_cannot_follow_is_refused(gpu_backend, given, cause):
    logits = torch.zeros(2, 100).cuda()
    testbed.sample(logits, **given, backend=gpu_backend)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match=cause):
        testbed.sample(logits, **given, backend=gpu_backend)


def test_scratch_is_a_small_share_of_the_logits(gpu_backend):
    logits = torch.zeros(256, 128_256, device="cuda")
    history = torch.zeros(256, 512, dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    testbed.sample(logits, top_p=0.9, history=history, presence_penalty=1.0, backend=gpu_backend)
    assert torch.cuda.max_memory_allocated() - before < 0.05 * logits.nbytes / 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_token_differs_in_a_large_random_run(gpu_backend, rng, dtype):
    for vocab in 1000, 50_257, 128_256, 262_144:
        logits = torch.from_numpy(awkward_rows(rng, vocab)).to(getattr(torch, dtype))
        on_device = logits.cuda()
        for rows in 3, 13, 25, 60, 130, 3000:
            given = mixed_filters(rng, rows, vocab) | {
                "indices": rng.integers(0, len(logits), rows),
                "seed": rng.integers(0, 2**63, rows),
                "filter_order": str(rng.choice(["joint", "top_k_first"])),
            }
            result = testbed.sample(on_device, **on_gpu(given), backend=gpu_backend)
            expected = testbed.sample(logits, **given, backend="cpu")
            assert_same_bits(on_host(result), on_host(expected))


def test_flashinfers_signatures_take_device_tensors(rng):
    logits = torch.from_numpy(rng.standard_normal((6, 3000), np.float32))
    indices, top_k = torch.tensor([5, 0, 0, 2]), torch.arange(1, 7, dtype=torch.int32) * 9

    def results(to):
        random = {"indices": to(indices), "seed": to(torch.tensor([3])), "offset": 4}
        probs = to(logits.softmax(-1))
        return [
            flashinfer.top_k_top_p_sampling_from_probs(probs, to(top_k), 0.9, **random),
            *flashinfer.min_p_sampling_from_probs(probs, 0.1, return_valid=True, **random),
            *flashinfer.top_k_top_p_sampling_from_logits(
                to(logits), 50, 0.9, return_logprob=True, **random
            ),
        ]

    for found, expected in zip(results(torch.Tensor.cuda), results(torch.clone), strict=True):
        assert found.is_cuda
        assert torch.equal(found.cpu(), expected)
    unseeded = [flashinfer.sampling_from_logits(logits.cuda()).tolist() for _ in range(2)]
    assert unseeded[0] != unseeded[1]

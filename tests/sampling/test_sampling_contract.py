"""What every back end promises, against the float64 reference and against the CPU."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

import testbed
from testbed.sampling import reference
from tests.support.sampling import (
    INF,
    LARGEST_U,
    NAN,
    assert_same_bits,
    awkward_rows,
    kept,
    mixed_edits,
    mixed_filters,
    rows_of,
)

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")


def assert_near_reference(probs, logits, **parameters):
    """Within 1e-5 of the reference, whose cuts may be moved by 1e-6."""
    nearest = np.full(len(probs), np.inf)
    for nudge in 0, -1e-6, 1e-6:
        top_p = np.asarray(parameters.get("top_p", 1.0), float)
        nudged = np.where(top_p < 1, np.maximum(top_p + nudge, 1e-9), 1)
        expected = reference.probs(logits, **parameters | {"top_p": nudged})
        same_set = ((probs > 0) == (expected > 0)) | (
            (probs == 0) & (expected <= 1e-11 * expected.max(1, keepdims=True))
        )
        distance = np.where(same_set.all(1), abs(probs - expected).sum(1) / 2, np.inf)
        nearest = np.minimum(nearest, distance)
    assert np.flatnonzero(nearest > 1e-5).tolist() == []


@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@pytest.mark.parametrize("vocab", [1, 37, 256, 1025, 9001])
def test_probs_match_the_reference(quick, backend, rng, vocab, order):
    logits = awkward_rows(rng, vocab)
    indices = np.arange(240 if backend.real else 24) % len(logits)
    parameters = mixed_filters(rng, len(indices), vocab)
    parameters |= {"indices": indices, "filter_order": order}
    assert_near_reference(quick.probs(logits, **parameters), logits, **parameters)


@pytest.mark.parametrize("top_k", [2, 31, 33, 50, 64])
def test_short_lists_match_the_reference_whatever_rows_came_before(rng, top_k):
    """The CPU sorts up to 64 candidates, and first tries the top-k floor of the earlier rows."""
    alike = rng.standard_normal((300, 256)).astype(np.float32)
    masked = np.where(rng.random((40, 256)) < np.linspace(0.05, 0.3, 40)[:, None], alike[:40], -INF)
    logits = np.concatenate([alike, (4 * alike).round() / 4, masked, awkward_rows(rng, 256), alike])
    parameters = {"top_k": top_k, "top_p": rng.choice([0.31, 0.9003, 0.99993], len(logits))}
    assert_near_reference(testbed.probs(logits, backend="cpu", **parameters), logits, **parameters)


def test_edits_match_the_reference(quick, backend, rng):
    logits = awkward_rows(rng, 199)
    indices = np.arange(360 if backend.real else 36) % len(logits)
    parameters = mixed_filters(rng, len(indices), 199) | mixed_edits(rng, len(indices), 199)
    before = logits.copy()
    probs = quick.probs(logits, indices=indices, **parameters)
    assert_near_reference(probs, logits, indices=indices, **parameters)
    assert logits.tobytes() == before.tobytes()


def test_probabilities_as_input_match_the_reference(quick, backend, rng):
    probs = reference.probs(awkward_rows(rng, 1500)).astype(np.float32) * 7
    indices = np.arange(120 if backend.real else 24) % len(probs)
    parameters = mixed_filters(rng, len(indices), 1500)
    parameters |= {"temperature": 1, "indices": indices, "from_probs": True}
    assert_near_reference(quick.probs(probs, **parameters), probs, **parameters)


def test_the_draw_is_the_inverse_cdf_of_probs(quick, backend, rng):
    logits = awkward_rows(rng, 2500)
    rows = 600 if backend.real else 36
    parameters = mixed_filters(rng, rows, 2500) | {"indices": np.arange(rows) % len(logits)}
    uniforms = np.where(rng.random(rows) < 0.3, rng.choice([0, LARGEST_U], rows), rng.random(rows))
    out = quick(logits, uniforms=uniforms, **parameters)
    probs = quick.probs(logits, **parameters).astype(float)
    drawn = np.arange(rows), out.tokens
    assert out.ok.all()
    assert (probs[drawn] > 0).all()
    assert (probs.cumsum(1)[drawn] > uniforms - 1e-6).all()
    assert (probs.cumsum(1)[drawn] - probs[drawn] < uniforms + 1e-6).all()


def test_a_running_sum_must_exceed_u_not_meet_it(sampler):
    uniforms = [0.25 - 2.0**-53, 0.25]
    out = sampler(rows_of([1, 1, 1, 1]), indices=[0, 0], uniforms=uniforms)
    assert out.tokens.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("logits", "parameters", "expected"),
    [
        ([1, 1, 1, 1], {"top_p": 0.5}, {0, 1}),
        ([1, 1, 1, 1], {"top_p": 0.51}, {0, 1, 2}),
        ([1, 2, 3], {"top_p": 1e-45}, {2}),
        ([3, 1, 3], {"min_p": 1}, {0, 2}),
        ([-1e-40, -0.0, 1e-40, -1], {"top_k": 2}, {0, 1}),
        ([1, 2, 3], {"top_k": 2**70}, {0, 1, 2}),
        ([0, -25], {}, {0, 1}),
        ([3e38, -3e38], {"temperature": 1e6}, {0}),
    ],
)
def test_edges_of_the_kept_set(sampler, logits, parameters, expected):
    assert kept(sampler.probs(rows_of(logits), **parameters)[0]) == expected


@pytest.mark.parametrize("parameters", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
def test_bad_rows_fail_alone(quick, rng, parameters):
    logits = rng.standard_normal((6, 1300), np.float32)
    parameters |= {"seed": 4, "logprobs": "raw", "top_logprobs": 2}
    clean = quick(logits, **parameters)
    logits[0, 1299], logits[2, 5], logits[3], logits[4, :1024] = NAN, INF, -INF, -NAN
    out, good = quick(logits, **parameters), np.array([0, 1, 0, 0, 0, 1], bool)
    assert (out.ok == good).all()
    assert (out.tokens == np.where(good, clean.tokens, -1)).all()
    assert (out.logprobs == np.where(good, clean.logprobs, -INF)).all()
    assert (out.top_tokens[~good] == -1).all()
    assert (quick.probs(logits, **parameters).any(1) == good).all()


def test_bad_probabilities_fail_their_row(quick):
    probs = rows_of([1, -1e-9], [NAN, 1], [0, 0], [INF, 1], [-0.0, 2])
    assert quick(probs, from_probs=True, seed=1).tokens.tolist() == [-1, -1, -1, -1, 1]


def test_a_ban_does_not_hide_a_nan_and_can_empty_a_row(sampler):
    out = sampler(rows_of([NAN, 1], [0, 1]), temperature=0, allowed_bitmask=[[0b10], [0]])
    assert out.tokens.tolist() == [-1, -1]


def test_each_edit_by_hand(quick):
    logits = rows_of([4, 3, -1, 0, 0, 0])
    probs = quick.probs(
        logits,
        logit_bias={0: 2},
        history=[[2, 0, 1, 1]],
        prompt_len=2,
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        min_tokens=3,
        end_tokens=[4],
        allowed_bitmask=[0b011111],
    )
    weights = np.exp([(4 + 2) / 2, 3 / 2 - 2 * 0.25 - 0.5, -1 * 2, 0, -INF, -INF])
    assert probs[0] == pytest.approx(weights / weights.sum(), rel=1e-6)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_logprobs_match_the_reference(quick, backend, rng, mode):
    logits = rng.standard_normal((5, 1100), np.float32) * 3
    logits[0, 4:] = -INF
    rows = 60 if backend.real else 12
    indices = rng.integers(5, size=rows)
    parameters = mixed_filters(rng, rows, 1100) | mixed_edits(rng, rows, 1100)
    parameters |= {"indices": indices, "temperature": rng.choice([0, 0.8, 1.7], rows)}
    so_far = -rng.random(rows, np.float32)
    out = quick(
        logits, seed=1, logprobs=mode, top_logprobs=7, cumulative_logprobs=so_far, **parameters
    )
    probs = reference.probs(logits, **({"indices": indices} if mode == "raw" else parameters))
    assert out.ok.sum() > rows / 2
    for row in np.flatnonzero(out.ok):
        best = np.argsort(-probs[row], kind="stable")[:7]
        listed = out.top_tokens[row] >= 0
        assert out.top_tokens[row, listed].tolist() == best[: listed.sum()].tolist()
        assert (probs[row, best[listed.sum() :]] < 1e-11).all()
        assert (out.top_logprobs[row, ~listed] == -INF).all()
        expected = np.log(probs[row, [out.tokens[row], *best[: listed.sum()]]])
        reported = [out.logprobs[row], *out.top_logprobs[row, listed]]
        assert reported == pytest.approx(expected, abs=1e-5)
    assert (out.cumulative_logprobs == so_far + out.logprobs).all()


def test_more_top_logprobs_than_tokens(sampler):
    out = sampler(rows_of([1, -INF, 2, 1]), seed=1, logprobs="raw", top_logprobs=5)
    assert out.top_tokens.tolist() == [[2, 0, 3, -1, -1]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_strides_change_nothing(quick, rng, dtype):
    wide = (rng.standard_normal((6, 2 * 1031)) * 3).astype(dtype)
    parameters = {"seed": 3, "top_p": [1, 0.9, 0.9], "top_k": [0, 0, 20], "logprobs": "processed"}
    repeated = np.broadcast_to(wide[0], (3, wide.shape[1]))
    for view in wide[:3, 1:1032], wide[::2, ::2], wide[::-2, ::-1], wide[:3].T.copy().T, repeated:
        plain = np.ascontiguousarray(view, np.float32)
        assert_same_bits(quick(view, **parameters), quick(plain, **parameters))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_precision_value_is_read_exactly(bulk, dtype):
    logits = np.zeros((1 << 16, 2), dtype)
    logits[:, 1] = np.arange(1 << 16).astype(np.uint16).view(dtype)
    parameters = {"temperature": 1e-6, "logprobs": "processed", "top_logprobs": 2, "seed": 0}
    for mode in "raw", "processed":
        parameters["logprobs"] = mode
        assert_same_bits(bulk(logits, **parameters), bulk(logits.astype("f4"), **parameters))


def test_an_empty_batch(sampler):
    logits = np.zeros((0, 5), np.float32)
    out = sampler(logits, logprobs="raw", top_logprobs=2)
    assert (out.tokens.shape, out.tokens.dtype, out.top_tokens.shape) == ((0,), np.int32, (0, 2))
    assert sampler.probs(logits).shape == (0, 5)


def test_a_row_is_the_same_alone_and_in_any_batch(quick, backend, rng):
    logits = awkward_rows(rng, 5000)
    rows = 400 if backend.real else 24
    parameters = mixed_filters(rng, rows, 5000)
    parameters |= {
        "indices": np.arange(rows) % len(logits),
        "seed": rng.integers(1 << 62, size=rows),
    }
    whole = quick(logits, logprobs="processed", **parameters)
    for size in 1, 3, 17, rows:
        chosen = rng.permutation(rows)[:size]
        part = {name: values[chosen] for name, values in parameters.items()}
        out = quick(logits, logprobs="processed", **part)
        assert (out.tokens == whole.tokens[chosen]).all()
        assert (out.logprobs == whole.logprobs[chosen]).all()


FEATURES = {
    "filters": {"logprobs": "processed"},
    "joint": {"filter_order": "joint", "logprobs": "raw", "top_logprobs": 5},
    "edits": {"logprobs": "processed", "top_logprobs": 40, "cumulative_logprobs": -1.5},
    "rejection": {"algorithm": "rejection", "max_rounds": 3, "logprobs": "raw"},
    "probabilities": {"from_probs": True, "temperature": 1, "logprobs": "processed"},
}


@pytest.mark.parametrize("scale", ["small", pytest.param("large", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("feature", FEATURES)
def test_gpus_agree_with_the_cpu_to_the_bit(gpu_backend, rng, feature, scale):
    if scale == "large":
        sizes = [(1, 24), (256, 2000), (50_257, 3), (50_257, 300), (131_072, 40)]
    elif gpu_backend.real:
        sizes = [(9001, 24), (300, 24)]
    else:
        sizes = [(9001, 24)] if gpu_backend == "cupy" else [(70, 4)]
    for (vocab, rows), dtype in zip(sizes, DTYPES * 2, strict=False):
        logits = awkward_rows(rng, vocab)
        if feature == "probabilities":
            logits = testbed.probs(logits, backend="cpu")
        logits = logits.astype(dtype)
        parameters = mixed_filters(rng, rows, vocab) | FEATURES[feature]
        parameters |= {"indices": np.arange(rows) % len(logits), "seed": 7, "position": 1 << 40}
        if feature == "edits":
            parameters |= mixed_edits(rng, rows, vocab)
        gpu, cpu = (testbed.Sampler(name, **parameters) for name in (gpu_backend, "cpu"))
        assert_same_bits(gpu(logits), cpu(logits))
        np.testing.assert_array_equal(gpu.probs(logits), cpu.probs(logits))


def test_tokens_never_change_between_releases_or_machines(quick):
    """Saved runs replay only while this holds. The input is exact on any machine."""
    logits = (np.arange(8 * 3001, dtype=np.int64) ** 2 % 1013 / 64).astype("f4").reshape(8, -1)
    out = quick(
        logits,
        temperature=[1, 0.7, 1.3, 1, 0.9, 2, 0, 1],
        top_k=[0, 0, 50, 0, 2000, 0, 0, 7],
        top_p=[1, 1, 0.9, 0.95, 0.5, 1, 1, 1],
        min_p=[0, 0, 0, 0, 0, 0.1, 0, 0],
        seed=42,
        logprobs="processed",
    )
    digest = hashlib.sha256(out.tokens.tobytes() + out.logprobs.tobytes()).hexdigest()
    assert digest[:16] == "0e00b8c012dcd782"

"""The rest of FlashInfer's sampling module, in NumPy and in torch on each device."""

import numpy as np
import pytest

import testbed
from testbed.sampling import flashinfer
from testbed.sampling.arrays import from_numpy, to_numbers
from tests.support.sampling import INF, NAN, fits

torch = pytest.importorskip("torch")
PLACES = [("numpy", -1), ("torch", -1), pytest.param(("torch", 0), marks=pytest.mark.gpu)]


@pytest.fixture(params=PLACES, ids=str)
def array(request):
    if request.param[1] == 0 and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return lambda values, dtype="f4": from_numpy(np.array(values, dtype), *request.param)


def assert_close(values, wanted):
    np.testing.assert_allclose(to_numbers(values), wanted, rtol=1e-5, atol=1e-6)


def test_softmax_and_its_logarithms(array, rng):
    logits, warmth = 9 * rng.standard_normal((2, 3, 50), np.float32), rng.uniform(0.5, 2, (2, 3))
    logits[0, 0, 7], logits[1, 2] = -INF, -INF
    scaled = torch.tensor(logits / warmth.astype("f4")[..., None]).double()
    wanted, given = scaled.log_softmax(-1).numpy(), (array(logits), array(warmth))
    assert_close(flashinfer.softmax(*given), np.exp(wanted))
    assert_close(flashinfer.log_softmax(*given), wanted)
    out = array(np.zeros((2, 3, 3)))
    ids = array(np.broadcast_to([7, 0, 50], (2, 3, 3)), "i4")
    scores, lse = flashinfer.log_probs(given[0], ids, given[1], return_lse=True, out=out)
    assert scores is out
    assert_close(scores, wanted[..., [7, 0, 0]] + [0, 0, NAN])
    assert_close(lse[0], scaled.logsumexp(-1)[0])


def test_log_probs_under_filters(array):
    logits, ids = array(np.log([[0.5, 0.3, 0.2]] * 2 + [[NAN] * 3])), array([1, 2, 0], "i8")
    assert_close(flashinfer.log_probs(logits, ids, top_k=2), [np.log(0.375), -INF, NAN])


def test_renormalising_and_masking(array):
    probs = array([[0.1, 0.6, 0.3, 0], [1, 1e-30, 1e-31, 1e-30]])
    assert_close(flashinfer.top_p_renorm_probs(probs, 0.7), [[0, 2 / 3, 1 / 3, 0], [1, 0, 0, 0]])
    kept = flashinfer.top_k_renorm_probs(probs, array([1, 2], "i8"))
    assert to_numbers(kept).tolist() == [[0, 1, 0, 0], [1, np.float32(1e-30), 0, 0]]
    masked = flashinfer.top_k_mask_logits(array([[-900, INF, -INF, -901], [0, 2, 2, 2]], "f2"), 2)
    assert str(masked.dtype).endswith("float16")
    assert to_numbers(masked).tolist() == [[-900, INF, -INF, -INF], [-INF, 2, 2, -INF]]
    assert flashinfer.min_p_sampling_from_probs(probs, array([1, 1], "i8")).tolist() == [1, 0]


def test_rows_with_equal_seeds_are_independent(array):
    probs, zeros = array(np.ones((8000, 4))), array(np.zeros(8000), "i8")
    tokens = to_numbers(flashinfer.sampling_from_probs(probs, seed=zeros + 7, offset=zeros))
    assert fits(4 * tokens[::2] + tokens[1::2], np.ones(16))
    same = flashinfer.sampling_from_probs(probs, seed=zeros + 7, offset=zeros, batch_invariant=True)
    assert set(same.tolist()) == {tokens[0]}
    seeds = array(np.arange(8000), "u8")
    own = testbed.sample(probs, seed=seeds, from_probs=True).tokens.tolist()
    assert flashinfer.sampling_from_probs(probs, seed=seeds, offset=zeros).tolist() == own


@pytest.mark.parametrize("per_row", [False, True])
def test_chain_speculative_sampling(array, per_row):
    rows = 4000
    drafted, target = array([[[0.8, 0.2]] * 2] * rows), array([[[0.4, 0.6]] * 3] * rows)
    zeros, before = array(np.zeros(rows), "i8"), array(np.full(rows, 10), "i4")
    random = {"seed": zeros, "offset": zeros} if per_row else {"seed": 1, "offset": 0}
    drafts = array(np.zeros((rows, 2)), "i4")
    results = flashinfer.chain_speculative_sampling(drafted, drafts, target, before, **random)
    tokens, accepted, emitted = map(to_numbers, results)
    assert results[1] is before
    assert ((tokens >= 0).sum(1) == emitted + 1).all()
    assert (tokens[emitted == 0, 0] == 1).all()
    assert fits(emitted, np.array([0.5, 0.25, 0.25]))
    assert fits(accepted - 10, np.array([0.25, 0.5, 0.25]))

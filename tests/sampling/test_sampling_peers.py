"""Our sampler beside transformers' processors, and behind FlashInfer's signatures."""

import numpy as np
import pytest

import testbed
from testbed.sampling import flashinfer
from tests.support.sampling import INF, NAN, kept

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers.generation.logits_process")


@pytest.mark.parametrize("model", ["gpt2", "smollm2"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 50, 1, 0), (0.8, 50, 0.9, 0), (1, 0, 0.95, 0), (1.3, 0, 1, 0.02), (0.7, 1000, 0.99, 1e-3)],
)
def test_kept_sets_equal_transformers(bulk, hf, data, model, temperature, top_k, top_p, min_p):
    logits = np.load(data / "logits" / f"{model}.npy")
    scores = hf.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits).double())
    if top_k:
        scores = hf.TopKLogitsWarper(top_k)(None, scores)
    scores = hf.MinPLogitsWarper(min_p)(None, hf.TopPLogitsWarper(top_p)(None, scores))
    ours = bulk.probs(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for row, probs, theirs in zip(logits, ours, scores.numpy() > -INF, strict=True):
        differing = list(kept(probs) ^ kept(theirs))
        # Only tokens tied with the last one kept may differ.
        assert (row[differing] == row[probs > 0].min()).all()
        assert top_k or len(kept(probs)) == len(kept(theirs))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_penalties_and_ngram_bans_equal_transformers(hf, rng, size):
    logits, history = rng.standard_normal((30, 9), np.float32), rng.integers(5, size=(30, 12))
    scores = torch.tensor(logits)
    for step in hf.RepetitionPenaltyLogitsProcessor(1.3), hf.NoRepeatNGramLogitsProcessor(size):
        scores = step(torch.tensor(history), scores)
    ours = testbed.probs(logits, history=history, repetition_penalty=1.3, no_repeat_ngram_size=size)
    np.testing.assert_array_equal(ours, testbed.probs(scores.numpy()))


PROBS = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]])
SOURCES = torch.arange(400) % 2


@pytest.mark.parametrize(
    ("name", "arguments", "first", "second"),
    [
        ("sampling_from_probs", (), {0, 1, 2, 3}, {0, 1, 2, 3}),
        ("sampling_from_logits", (), {0, 1, 2, 3}, {0, 1, 2, 3}),
        ("top_k_sampling_from_probs", (torch.tensor([1, 2]),), {0}, {2, 3}),
        ("top_p_sampling_from_probs", (0.6,), {0, 1}, {2, 3}),
        ("min_p_sampling_from_probs", (torch.tensor([0.4]),), {0, 1, 2}, {1, 2, 3}),
        ("top_k_top_p_sampling_from_probs", (2, 0.5), {0}, {3}),
        ("top_k_top_p_sampling_from_logits", (2, torch.tensor([0.5, 0.9])), {0}, {2, 3}),
    ],
)
def test_flashinfer_filters_go_by_source_row(name, arguments, first, second):
    rows = PROBS if name.endswith("probs") else PROBS.log()
    tokens = getattr(flashinfer, name)(rows, *arguments, SOURCES, seed=1, offset=0)
    assert tokens.dtype == SOURCES.dtype
    assert (set(tokens[::2].tolist()), set(tokens[1::2].tolist())) == (first, second)


def test_flashinfer_generators_seeds_and_offsets():
    def draw(**random):
        return flashinfer.sampling_from_probs(PROBS, SOURCES, **random).tolist()

    generator = torch.Generator().manual_seed(1)
    first = draw(generator=generator)
    assert first != draw(generator=generator)
    assert first == draw(generator=generator.manual_seed(1))
    offset = torch.tensor([4], dtype=torch.uint64)
    assert draw(seed=3, offset=4) == draw(seed=torch.tensor([3]), offset=offset)
    assert draw(seed=3, offset=4) != draw(seed=3, offset=8)


def test_flashinfer_validity_and_buffers():
    probs, out = torch.tensor([[NAN, 1], [0, 1]]), torch.zeros(2, dtype=torch.int32)
    tokens, valid = flashinfer.top_p_sampling_from_probs(probs, 0.5, return_valid=True, out=out)
    assert tokens is out
    assert (tokens.tolist(), valid.tolist()) == ([-1, 1], [False, True])
    with pytest.raises(ValueError, match="NaN"):
        flashinfer.sampling_from_probs(probs, check_nan=True)


def test_flashinfer_logprobs():
    tokens, full, within = flashinfer.top_k_top_p_sampling_from_logits(
        PROBS.log(), 2, 1.0, temperature=0.5, return_logprob=True, return_kept_logprob=True
    )
    squares = PROBS[[0, 1], tokens].numpy() ** 2
    assert full.exp().numpy() == pytest.approx(squares / 0.30, rel=1e-5)
    assert within.exp().numpy() == pytest.approx(squares / 0.25, rel=1e-5)


def test_flashinfer_softcap():
    logits, temperature = torch.tensor([[0.0, 90, 100]] * 4), torch.tensor([0.0, 1])
    best, tokens, entropy, probs = flashinfer.softcap_sampling_from_logits(
        logits, temperature, 1, 30
    )
    expected = torch.distributions.Categorical(logits=(logits[3] / 30).tanh() * 30)
    assert (tokens[:2].tolist(), best.tolist()) == ([2, 2], [2] * 4)
    assert entropy.tolist() == pytest.approx([0, 0] + [expected.entropy().item()] * 2, abs=1e-5)
    assert torch.allclose(probs[3], expected.probs.bfloat16())

"""The candidate kernels against a sort of every continuation."""

from itertools import pairwise

import numpy as np
import pytest

import testbed
from testbed.backends import cpu_model
from testbed.backends.gpu_beams import GpuBeams
from testbed.core.plan import NO_TOKEN, BeamGroup, Sampling
from testbed.models import load_model
from tests.support.rig import Rig, ints, prompt_of


def best_of(totals, keep):
    """(score, beam, token) from a [beams, vocab] matrix, ties to the lower beam and token."""
    order = np.argsort(-totals, axis=None, kind="stable")[:keep]
    found = [(totals.flat[i], *divmod(int(i), totals.shape[1])) for i in order]
    return [candidate for candidate in found if candidate[0] > -np.inf]


@pytest.mark.parametrize(("width", "keep"), [(1, 1), (4, 8), (9, 5), (30, 70)])
def test_the_kernel_ranks_by_score_then_beam_then_token(backend, width, keep):
    rng = np.random.default_rng(width)
    rank = cpu_model.rank_beams if backend == "cpu" else GpuBeams(backend).rank
    bounds = ints(0, 1, 4, 6)
    scores = rng.integers(-2, 0, 6).astype(np.float32)  # few values, so that ties abound
    by_token = rng.choice([-np.inf, -2, -1, 0], (6, width)).astype(np.float32)
    tokens = np.array([rng.permutation(width) for _ in range(6)], np.int32)
    found, picks = rank(bounds, scores, tokens, np.take_along_axis(by_token, tokens, 1), keep)
    for group, (low, high) in enumerate(pairwise(bounds)):
        expected = best_of(scores[low:high, None] + by_token[low:high], keep)
        n = len(expected)
        chosen = picks[group, :n]
        ours = zip(found[group, :n], chosen // width - low, tokens.flat[chosen], strict=True)
        assert list(ours) == expected
        assert (picks[group, n:] == -1).all()


@pytest.mark.parametrize("kind", ["synthetic", "lengths"])
def test_groups_get_the_best_of_all_their_continuations(fast_backend, kind):
    model = load_model(kind, vocab_size=50)
    rig = Rig(model, fast_backend, permute_logits=True)
    prompts = [prompt_of(3 + slot, vocab=50) for slot in range(6)]
    for slot, prompt in enumerate(prompts):
        rig.admit(slot, prompt, Sampling(beam=True, temperature=5, top_k=1))
    groups = [
        BeamGroup(ints(4, 0, 2), np.float32([-1, -1.5, -np.inf]), 6),
        BeamGroup(ints(1), np.float32([0]), 60),
        BeamGroup(ints(3, 5), np.float32([0, 0]), 4),
    ]
    output = rig.run(range(6), beams=groups, poisoned=[5])
    assert (output.tokens == NO_TOKEN).all()
    for group, found in zip(groups[:2], output.candidates, strict=False):
        rows = np.stack([cpu_model.log_softmax(model.logits(prompts[s])) for s in group.slots])
        assert list(zip(*found, strict=True)) == best_of(group.scores[:, None] + rows, group.keep)
    assert len(output.candidates[2].tokens) == 0


def test_edits_apply_to_logprobs_and_nothing_is_normalised_again(fast_backend):
    model, prompt = load_model("synthetic", vocab_size=50), prompt_of(5, vocab=50)
    row = cpu_model.log_softmax(model.logits(prompt))
    best, worst = int(row.argmax()), int(row.argmin())
    rig = Rig(model, fast_backend)
    edits = {"min_tokens": 1, "end_tokens": (best,), "logit_bias": ((worst, 9.0),)}
    rig.admit(0, prompt, Sampling(beam=True, **edits))
    (found,) = rig.run([0], beams=[BeamGroup(ints(0), np.float32([0]), 4)]).candidates
    row[best], row[worst] = -np.inf, row[worst] + np.float32(9)
    assert list(zip(*found, strict=True)) == best_of(row[None], 4)
    assert worst in found.tokens


def test_log_softmax_is_the_samplers_raw_logprob_bit_for_bit():
    logits = load_model("synthetic", vocab_size=2500).logits([1, 2, 3])
    top = testbed.sample(logits[None], seed=0, logprobs="raw", top_logprobs=1000)
    np.testing.assert_array_equal(
        cpu_model.log_softmax(logits)[top.top_tokens[0]], top.top_logprobs[0]
    )

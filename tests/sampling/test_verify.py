"""`testbed.verify`: plain decoding without draft logits, and the target's distribution with."""

import numpy as np
import pytest

import testbed
from testbed.sampling import reference
from testbed.sampling.arrays import from_numpy, narrow
from tests.support.sampling import INF, NAN, assert_same_bits, fits, mixed_step, rows_of


def test_without_draft_logits_it_is_plain_decoding(sampler, rng):
    rows, k, vocab = 6, 3, 40
    step = mixed_step(rng, rows, k, vocab)
    logits, masks = step.pop("logits"), step.pop("allowed_bitmask")
    del step["draft_tokens"], step["draft_logits"], step["draft_len"]
    history = [list(line[:n]) for line, n in zip(step["history"], step["history_len"], strict=True)]
    plain, options = [], step | {"logprobs": "raw", "top_logprobs": 2}
    for place in range(k + 1):
        grown = {"history": history, "history_len": None, "position": step["position"] + place}
        cpu = testbed.sample(logits[:, place], allowed_bitmask=masks[:, place], **options | grown)
        plain.append(cpu)
        history = [[*line, max(token, 0)] for line, token in zip(history, cpu.tokens, strict=True)]
    tokens = np.stack([each.tokens for each in plain], 1)
    counts = np.arange(rows) % (k + 1) + 1
    drafts = (
        np.where(np.arange(1, k + 1) < counts[:, None], tokens[:, :k], tokens[:, :k] + 1) % vocab
    )
    out = sampler.verify(logits, drafts, allowed_bitmask=masks, **options)

    reached = np.arange(k + 1) < counts[:, None]
    reached &= ~(reached & (tokens < 0)).any(1, keepdims=True)
    assert reached[:, -1].any()
    assert out.count.tolist() == reached.sum(1).tolist()
    for name, padding in ("tokens", -1), ("logprobs", -INF), ("top_tokens", -1):
        wanted = np.stack([getattr(each, name) for each in plain], 1)
        wanted[~reached] = padding
        np.testing.assert_array_equal(getattr(out, name), wanted, name)


@pytest.mark.parametrize("vocab", [5, 333, 2500])
@pytest.mark.parametrize("with_logits", [False, True])
def test_it_agrees_with_the_reference(quick, rng, vocab, with_logits):
    step = mixed_step(rng, 120 if quick.backend == "cpu" else 12, 3, vocab)
    step |= {"logprobs": "processed"} | ({} if with_logits else {"draft_logits": None})
    out, wanted = quick.verify(**step), reference.verify(**step)
    same = (out.tokens == wanted.tokens).all(1)
    assert (~same).sum() <= 1  # a draw within rounding of a boundary
    assert out.count[same].tolist() == wanted.count[same].tolist()
    assert out.count.max() > 1
    np.testing.assert_allclose(out.logprobs[same], wanted.logprobs[same], atol=1e-4, rtol=1e-5)
    if quick.backend != "cpu":
        assert_same_bits(out, testbed.verify(**step))


@pytest.mark.parametrize("filters", [{}, {"top_k": 6, "top_p": 0.9, "min_p": 0.05}])
def test_tokens_follow_probs_and_a_small_bias_would_show(bulk, rng, filters):
    draws, vocab, warm = 400_000, 8, {"temperature": 0.7}
    target = rng.standard_normal((3, vocab), np.float32) / 2
    drafted = target[:2] + rng.standard_normal((2, vocab), np.float32) / 2
    p, q = testbed.probs(target, **warm, **filters), testbed.probs(drafted, **warm)
    same = {"indices": np.zeros(draws, np.int32), "seed": 1, **warm}
    # With the verifier's own seed and positions, as an engine would draw them.
    drafts = np.stack([testbed.sample(drafted[[i]], position=i, **same).tokens for i in (0, 1)], 1)
    out = bulk.verify(target[None], drafts, drafted[None], **same, **filters)

    for place in range(3):
        assert fits(out.tokens[out.count > place, place], p[place])
    assert fits(out.tokens[(out.count > 1) & (out.tokens[:, 0] == p[0].argmax()), 1], p[1])
    accepted = np.minimum(p[0], q[0]).sum()
    assert fits((out.count > 1).astype(int), np.array([1 - accepted, accepted]))
    misled = bulk.verify(target[None], drafts, 0.95 * drafted[None], **same, **filters)
    assert not fits(misled.tokens[:, 0], p[0])
    assert abs(np.bincount(misled.tokens[:, 0], minlength=vocab) / draws - p[0]).max() < 0.01


def test_a_row_gets_the_same_tokens_in_any_batch_and_layout(quick, rng):
    torch = pytest.importorskip("torch")
    logits = from_numpy(
        narrow(rng.standard_normal((4, 3, 70), "f4"), "bfloat16"), "torch", -1, "bfloat16"
    )
    drafted, seeds = (logits[:, :2] + torch.ones(70).cumsum(0) / 70).half(), np.arange(4)
    drafts = logits[:, :2].argmax(-1)
    whole = quick.verify(logits, drafts, drafted, seed=seeds, top_p=0.9)
    assert isinstance(whole.count, torch.Tensor)
    strided = [x.float().permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in (logits, drafted)]
    some = [3, 1]
    part = quick.verify(strided[0], drafts[some], strided[1], indices=some, seed=some, top_p=0.9)
    assert part.tokens.tolist() == whole.tokens[some].tolist()


def test_only_a_place_that_is_reached_can_fail_its_row(sampler):
    sure, bad = [0, -INF], [NAN, 0]
    logits = np.stack([rows_of(sure, bad)] * 3 + [rows_of(sure, sure)])
    drafted = np.stack([rows_of([0, 0])] * 3 + [rows_of(bad)])
    options = {"logprobs": "processed", "cumulative_logprobs": -1.0, "seed": 0}
    out = sampler.verify(logits, [[0], [1], [0], [0]], drafted, [1, 1, 0, 1], **options)
    assert out.tokens.tolist() == [[-1, -1], [0, -1], [0, -1], [-1, -1]]
    assert (out.count.tolist(), out.ok.tolist()) == ([0, 1, 1, 0], [False, True, True, False])
    assert out.logprobs.tolist() == [[-INF, -INF], [0, -INF], [0, -INF], [-INF, -INF]]
    assert out.cumulative_logprobs.tolist() == [-INF, -1, -1, -INF]


def test_with_more_drafts_than_lanes_the_residual_is_that_of_the_rejected_place(quick):
    places, rejected = np.arange(41), [3, 35]
    logits = np.full((2, 41, 48), -INF, np.float32)
    logits[:, places, places] = 0
    drafts = np.tile(places[:-1], (2, 1))
    drafts[[0, 1], rejected] = 47
    out = quick.verify(logits, drafts, np.zeros((2, 40, 48), np.float32), seed=0)
    assert out.tokens.tolist() == [np.where(places <= at, places, -1).tolist() for at in rejected]


def test_edge_cases(sampler):
    logits = np.tile(np.float32([1, 3, 2]), (2, 3, 1))
    assert sampler.verify(logits, [[1, 1], []], temperature=0).tokens.tolist() == [
        [1] * 3,
        [1, -1, -1],
    ]
    assert (
        sampler.verify(logits[:, :1], np.zeros((2, 0), int), top_k=1).tokens.tolist() == [[1]] * 2
    )
    assert sampler.verify(logits[:0], np.zeros((0, 2), int), seed=0).tokens.shape == (0, 3)
    assert sampler.verify(logits, [[0, 2]] * 2, logits[:, :2], seed=0).count.tolist() == [3, 3]
    banned = sampler.verify(logits, [[1, 2]] * 2, temperature=0, bad_words=[[1, 1]])
    assert banned.tokens.tolist() == [[1, 2, 1]] * 2
    masks = np.int32(
        [[1], [2], [4], [4], [7], [7]]
    )  # a line for each place, as XGrammar fills them
    masked = sampler.verify(logits, [[0, 1]] * 2, temperature=0, allowed_bitmask=masks)
    assert masked.tokens.tolist() == [[0, 1, 2], [2, -1, -1]]
    assert not sampler.verify(logits, [[1, 1]] * 2, top_k=1, position=2**63 - 2).ok.any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "logits",
            [np.zeros((2, 5), "f4"), np.zeros((2, 0, 5), "f4"), np.zeros((2, 1025, 5), "f4")],
        ),
        (
            "draft_tokens",
            [[[0, 5], [0, 0]], [[0] * 3] * 2, np.zeros(2, int), np.zeros((2, 1), int)],
        ),
        ("draft_logits", [np.zeros((2, 3, 5), "f4"), np.zeros((2, 2, 4), "f4")]),
        ("draft_len", [3, -1, [1]]),
        ("allowed_bitmask", [np.ones((2, 1), "i4"), np.ones((2, 2, 1), "i4")]),
        ("uniforms", [0.5]),
    ],
)
def test_a_bad_value_is_named(backend, name, values):
    sound = {"logits": np.zeros((2, 3, 5), "f4"), "draft_tokens": [[0, 1], [2, 3]]}
    for value in values:
        with pytest.raises(ValueError, match=name):
            testbed.verify(**sound | {name: value}, backend=backend)

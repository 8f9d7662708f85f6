"""Small inputs that broke other samplers. Each names the report that it is modelled on."""

import ml_dtypes
import numpy as np
import pytest

import testbed
from testbed.sampling import reference
from tests.support.sampling import INF, LARGEST_U, NAN, fits, kept, rows_of


@pytest.mark.parametrize("temperature", [1, 0])
def test_a_nan_row_fails_alone(sampler, temperature):
    """flashinfer 2456, rtp-llm 1447"""
    out = sampler(rows_of([NAN, NAN], [0, 30]), temperature=temperature, seed=1)
    assert out.tokens.tolist() == [-1, 1]
    assert out.ok.tolist() == [False, True]


def test_the_only_finite_logit_is_past_a_tile(sampler):
    """flashinfer 3470"""
    logits = rows_of([-INF] * 1024 + [0])
    out = sampler(logits, indices=[0, 0, 0], uniforms=[0, LARGEST_U, 0.5], top_p=[1, 1, 0.9])
    assert out.tokens.tolist() == [1024] * 3


def test_a_row_of_masked_tokens_fails(sampler):
    """vllm 50843"""
    out = sampler(rows_of([-INF] * 5), seed=1, logprobs="processed")
    assert (out.tokens[0], out.ok[0], out.logprobs[0]) == (-1, False, -INF)


def test_top_k_may_exceed_the_unmasked_tokens(sampler):
    """flashinfer 1049"""
    out = sampler(rows_of([-INF, 2, -INF, 1]), top_k=3, indices=[0, 0], uniforms=[0, LARGEST_U])
    assert out.tokens.tolist() == [1, 3]


def test_the_ends_of_the_interval_skip_tokens_without_weight(sampler):
    """sglang 33423"""
    probs = rows_of([0, 0.5, 0.5, 0])
    out = sampler(probs, from_probs=True, indices=[0, 0], uniforms=[0, LARGEST_U])
    assert out.tokens.tolist() == [1, 2]


def test_a_token_less_likely_than_u_can_cross(sampler):
    """rtp-llm 1447"""
    assert sampler(rows_of([0.9, 0.05, 0.05]), from_probs=True, uniforms=0.92).tokens[0] == 1


def test_a_long_light_tail_keeps_its_mass(quick):
    """vllm 51367"""
    logits = rows_of([0] + [-19] * 100_000)
    tail = 1 - 1 / (1 + 100_000 * np.exp(-19))
    assert tail == pytest.approx(5.6e-4, rel=1e-3)
    assert quick.probs(logits)[0, 1:].sum(dtype=float) == pytest.approx(tail, rel=1e-3)
    out = quick(logits, indices=[0, 0, 0], uniforms=1 - tail * np.array([1.001, 0.999, 0.5]))
    assert out.tokens[0] == 0
    assert out.tokens[1:] == pytest.approx([100, 50_000], abs=20)


def test_tokens_follow_their_seeds(sampler):
    """flashinfer 4861"""
    logits = np.zeros((2, 100), np.float32)
    first, second = sampler(logits, seed=[5, 9]).tokens
    assert first != second
    assert sampler(logits, seed=[9, 5]).tokens.tolist() == [second, first]


@pytest.mark.parametrize("rows", [1, 8])
def test_ties_at_top_k_go_to_the_lower_id_in_any_batch(sampler, rows):
    """vllm 50979"""
    probs = sampler.probs(rows_of(*[[3, 2, 2, 2]] * rows), top_k=2)
    assert [kept(row) for row in probs] == [{0, 1}] * rows


def test_bfloat16_ties_agree_between_greedy_and_top_1(sampler):
    """vllm 41598"""
    logits = np.array([[16, 16.03, 1]] * 2, ml_dtypes.bfloat16)
    out = sampler(logits, temperature=[0, 1], top_k=[0, 1], uniforms=LARGEST_U)
    assert out.tokens.tolist() == [0, 0]


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(gpu_backend):
    """vllm 46560"""
    cupy = pytest.importorskip("cupy")
    logits = cupy.zeros((16_385, 131_072), cupy.float16)
    logits[-1] = -INF
    logits[-1, 7] = 0
    for filters in {}, {"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}:
        assert int(testbed.sample(logits, seed=1, backend=gpu_backend, **filters).tokens[-1]) == 7


def test_a_slice_of_wider_rows(sampler):
    """vllm 42684"""
    logits = rows_of([0, 9, 0, 99], [9, 0, 0, 99])[:, :3]
    assert sampler(logits, top_k=1, seed=1).tokens.tolist() == [1, 0]


@pytest.mark.parametrize(("order", "expected"), [("top_k_first", {0}), ("joint", {0, 1})])
def test_the_filter_order_holds_whatever_other_rows_ask(sampler, order, expected):
    """sglang 36173"""
    probs = rows_of(*[[0.4, 0.3, 0.2, 0.1]] * 2)
    options = {"from_probs": True, "filter_order": order}
    alone = sampler.probs(probs[:1], top_k=2, top_p=0.5, **options)
    mixed = sampler.probs(probs, top_k=[2, 0], top_p=[0.5, 1], min_p=[0, 0.3], **options)
    assert kept(alone[0]) == kept(mixed[0]) == expected


def test_no_limit_is_not_written_into_top_k(sampler):
    """rtp-llm 1447"""
    top_k = np.array([0, 2], np.int32)
    probs = sampler.probs(rows_of(*[[4, 3, 2, 1]] * 2), top_k=top_k)
    assert [kept(row) for row in probs] == [{0, 1, 2, 3}, {0, 1}]
    assert top_k.tolist() == [0, 2]


def test_greedy_honours_a_banned_ngram(sampler):
    """rtp-llm 1447"""
    out = sampler(rows_of([0, 5, 9, 1]), temperature=0, history=[[3, 2, 3]], no_repeat_ngram_size=2)
    assert out.tokens[0] == 1


def test_our_statistics_catch_a_top_p_that_a_cosine_passes(bulk):
    """FlashInfer's own test"""
    logits = -1.5 * np.log(rows_of(range(1, 101)))
    asked = reference.probs(logits, top_p=0.9)[0]
    draws = {"indices": np.zeros(20_000, int), "seed": 1}
    wrong = bulk(logits, top_p=0.8, **draws).tokens
    counts = np.bincount(wrong, minlength=100)
    assert counts @ asked / np.linalg.norm(counts) / np.linalg.norm(asked) > 0.99
    assert not fits(wrong, asked)
    assert fits(bulk(logits, top_p=0.9, **draws).tokens, asked)

"""`testbed check sampler` passes sound verifiers, and finds what is planted in others."""

import numpy as np
import pytest

import testbed
from testbed.checks.sampler import assert_sampler, check_sampler


def verifier(fault=None):
    """The textbook's algorithm in NumPy. Without draft logits, q is sure of each draft."""

    def verify(logits, draft_tokens, draft_logits=None, temperature=1.0, top_k=0, seed=0):
        rng, (rows, places, vocab) = np.random.default_rng(seed), logits.shape
        p = testbed.probs(logits.reshape(-1, vocab), temperature, top_k).reshape(logits.shape)
        q = np.zeros_like(p)
        if draft_logits is None:
            np.put_along_axis(q[:, :-1], draft_tokens[..., None], 1, 2)
        else:
            warmth = 1 if fault == "draft without temperature" else temperature
            q[:, :-1] = testbed.probs(draft_logits.reshape(-1, vocab), warmth).reshape(
                rows, -1, vocab
            )
        ratios = np.take_along_axis((p / q)[:, :-1], draft_tokens[..., None], 2)[..., 0]
        u = rng.random((rows, 1 if fault == "one uniform a row" else places - 1))
        lenience = {"lenient": 1.1, "timid": 0}.get(fault, 1)
        ends = np.logical_and.accumulate(u < lenience * ratios, 1).sum(1)
        p, q = p[np.arange(rows), ends], q[np.arange(rows), ends]
        weights = p if fault in ("no residual", "timid") else np.maximum(p - q, 0)
        tokens = np.pad(draft_tokens, [(0, 0), (0, 1)])
        tokens[np.arange(rows), ends] = (weights / rng.exponential(size=p.shape)).argmax(1)
        return (
            tokens
            if fault == "no padding"
            else np.where(np.arange(places) <= ends[:, None], tokens, -1)
        )

    return verify


def test_sound_verifiers_pass(cli):
    assert_sampler(verifier(), strict=True, draws=20_000)
    status, printed, _ = cli(
        "check", "sampler", "cpu", "--verifier", "--strict", "--draws", "20000"
    )
    assert status == 0
    assert printed.count("passed") == 5
    assert cli("check", "sampler", "testbed:sample", "--verifier")[0] == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no residual", "place 0: "),
        ("lenient", "place 0: "),
        ("draft without temperature", "temperature=0.5"),
        ("one uniform a row", "place 1"),
        ("no padding", "not some of them"),
    ],
)
def test_a_planted_fault_is_found(fault, message, monkeypatch):
    monkeypatch.setattr("testbed.checks.sampler.judging._SHRINK_S", 0.3)
    [found] = check_sampler(verifier(fault), only=["with draft logits"], draws=100_000)
    assert found.verdict == "FAILED"
    assert message in str(found)


def test_a_finding_is_shrunk():
    [found] = check_sampler(verifier("no residual"), only=["with draft logits"], draws=10_000)
    assert found.example.logits.size <= 6


def test_rejecting_everything_is_right_but_reported():
    found = check_sampler(verifier("timid"), only=["with draft logits", "acceptance"], draws=8000)
    assert [each.verdict for each in found] == ["passed", "convention"]


def test_a_history_that_does_not_grow_is_found():
    def verify(logits, draft_tokens, history=None, presence_penalty=0.0, seed=0):
        logits = logits.copy()
        if history is not None:
            logits[..., history[0]] -= presence_penalty
        return testbed.verify(logits, draft_tokens, seed=seed)

    found = check_sampler(verify, only=["without draft logits", "grown history"], draws=20_000)
    assert [each.verdict for each in found] == ["passed", "FAILED"]

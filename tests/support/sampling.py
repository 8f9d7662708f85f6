"""Inputs and statistics for the sampler's tests."""

import numpy as np
from scipy import stats

INF, NAN = np.inf, np.nan
LARGEST_U = 1 - 2.0**-53
FALSE_ALARM = 1e-6


def rows_of(*rows):
    return np.array(rows, np.float32)


def kept(probs):
    return set(np.flatnonzero(probs).tolist())


def awkward_rows(rng, vocab):
    """One row of each kind that takes its own way through a kernel."""
    noise = rng.standard_normal((11, vocab))
    zipf = 20 - 1.4 * np.log(rng.permutation(vocab) + 1) + 0.3 * noise[0]
    few = np.where(rng.permutation(vocab) < 10, noise[1], -INF)
    far_mask = np.where(rng.random(vocab) < 0.5, noise[2], np.finfo(np.float32).min)
    zeros = rng.choice([0.0, -0.0, 1e-40, -1e-40, -1.0], vocab)
    spread = noise[3] * 10.0 ** rng.integers(-30, 30, vocab)
    last_only = np.where(np.arange(vocab) == vocab - 1, 3, -INF)
    return rows_of(
        zipf, np.sort(zipf), np.sort(zipf)[::-1], noise[4], noise[5].round(), noise[6] * 8 - 150,
        np.full(vocab, 2.5), few, far_mask, zeros, spread, last_only,
    )  # fmt: skip


def mixed_filters(rng, rows, vocab):
    """Per-row parameters that switch every filter on and off."""
    return {
        "temperature": rng.choice([0, 1e-6, 0.3, 0.8, 1, 1, 1.7, 1e6], rows),
        "top_k": rng.choice([0, 0, 0, -1, 1, 2, 50, 300, 1500, vocab - 1, vocab], rows),
        "top_p": rng.choice([1, 1, 1, 1e-9, 0.31, 0.9003, 0.9503, 0.99993], rows),
        "min_p": rng.choice([0, 0, 0, 0, 1e-30, 0.002, 0.3, 1], rows),
    }


def mixed_edits(rng, rows, vocab):
    """Every edit at once, on tokens that collide with each other."""
    busy = rng.choice(vocab, min(vocab, 6), replace=False)
    lengths = rng.integers(0, 25, rows)
    return {
        "logit_bias": [
            {int(token): rng.choice([-INF, -2.5, 4, 25]) for token in busy[: rng.integers(4)]}
            for _ in range(rows)
        ],
        "history": rng.choice(busy, (rows, 24)),
        "history_len": lengths,
        "prompt_len": rng.integers(0, lengths + 1),
        "repetition_penalty": rng.choice([1, 0.7, 1.3], rows),
        "presence_penalty": rng.choice([0, -3, 0.6], rows),
        "frequency_penalty": rng.choice([0, -1.1, 0.3], rows),
        "no_repeat_ngram_size": rng.choice([0, 0, 1, 2, 3, 30], rows),
        "min_tokens": rng.choice([0, 8], rows),
        "end_tokens": busy[-2:],
        "allowed_bitmask": rng.choice([-1, -1, -1, 0, 0x5A5A5A5B], (rows, -(-vocab // 32))),
    }


def mixed_step(rng, rows, k, vocab):
    """Arguments of `verify` with every filter and edit, and drafts that are often accepted."""
    logits = rng.standard_normal((rows, k + 1, vocab), np.float32)
    logits *= rng.choice(np.float32([0.5, 3, 12]), (rows, 1, 1))
    noise = rng.standard_normal((rows, k, vocab), np.float32)
    drafted = logits[:, :k] + noise * rng.choice(np.float32([0, 0.3, 2]), (rows, 1, 1))
    drafts = np.where(rng.random((rows, k)) < 0.05, -1, drafted.argmax(-1))
    edits = mixed_edits(rng, rows, vocab)
    likely = np.concatenate([edits["history"][:, :2], logits.argmax(-1)], 1)
    words = [0x5A5A5A5B, 0x7FFFFFFF, -2, -1, -1, -1]
    return {
        "logits": logits,
        "draft_tokens": drafts,
        "draft_logits": drafted,
        "draft_len": np.maximum(k - rng.choice([0, 0, 0, 1, k], rows), 0),
        "seed": rng.integers(1 << 63, size=rows),
        "position": rng.choice([0, 77, (1 << 32) - 2], rows),
        **mixed_filters(rng, rows, vocab),
        **edits,
        "bad_words": [[rng.choice(line, n) for n in (2, 2, 3)] for line in likely],
        "allowed_bitmask": rng.choice(words, (rows, k + 1, -(-vocab // 32))).astype(np.int32),
    }


def fits(tokens, probs):
    """Whether a chi-square test accepts `tokens` as draws from `probs`."""
    counts = np.bincount(tokens, minlength=len(probs))
    probs, possible = np.asarray(probs, float), probs > 0
    if counts[~possible].any():
        return False
    expected = probs[possible] / probs.sum() * len(tokens)
    assert expected.min() >= 5, "too few draws for the test to be valid"
    return stats.chisquare(counts[possible], expected).pvalue > FALSE_ALARM


def assert_same_bits(result, expected):
    for name, field, wanted in zip(result._fields, result, expected, strict=True):
        assert (field is None) == (wanted is None), name
        if wanted is not None:
            assert field.dtype == wanted.dtype, name
            bits = f"u{wanted.itemsize}"
            np.testing.assert_array_equal(field.view(bits), wanted.view(bits), name)

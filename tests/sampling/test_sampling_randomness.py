"""The generator, the independence of its streams, and the distribution of tokens."""

import numpy as np
import pytest
from scipy import stats

from kernels_numba.cpu.philox import philox
from testbed.sampling import reference
from tests.support.sampling import FALSE_ALARM, fits, rows_of

DRAWS = 20_000
ONES = 0xFFFFFFFF


# The known answers published with Random123: counter, key, output.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_published_vectors(counter, key, expected):
    assert philox(*counter, *key) == reference.philox(counter, key) == expected


@pytest.mark.parametrize("seed", [2**64 - 3, [0, -1, 2**63 + 5]])
def test_back_ends_draw_from_that_generator(sampler, seed):
    """On equal logits the token is the leading bits of u."""
    positions = [0, 2**32, 2**63 - 1]
    out = sampler(np.zeros((3, 256), np.float32), seed=seed, position=positions)
    keys = [(each, 0) for each in seed] if isinstance(seed, list) else [(seed, i) for i in range(3)]
    expected = [
        int(256 * reference.uniform(key, position, stream))
        for (key, stream), position in zip(keys, positions, strict=True)
    ]
    assert out.tokens.tolist() == expected


def test_no_seed_takes_a_fresh_one(quick):
    logits = np.zeros((8, 1000), np.float32)
    assert (quick(logits).tokens != quick(logits).tokens).any()


def independent(first, second):
    return stats.chisquare(np.bincount(8 * first + second, minlength=64)).pvalue > FALSE_ALARM


STEPS = np.arange(DRAWS)


@pytest.mark.parametrize("algorithm", ["inverse_cdf", "rejection"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"seed": 1}, {"seed": 2}),
        ({"seed": 1}, {"seed": 1, "position": 1}),
        ({"seed": STEPS}, {"seed": STEPS + 1}),
        ({"seed": STEPS}, {"seed": STEPS + 2**32}),
        ({"seed": STEPS * 0, "position": STEPS}, {"seed": STEPS * 0, "position": STEPS + 1}),
        ({"seed": STEPS, "position": 0}, {"seed": STEPS, "position": 2**32}),
        ({"seed": STEPS, "position": 1}, {"seed": STEPS + 1, "position": 0}),
    ],
)
def test_streams_are_independent(bulk, first, second, algorithm):
    logits = np.zeros((DRAWS, 24), np.float32)
    a, b = (bulk(logits, top_k=8, algorithm=algorithm, **each).tokens for each in (first, second))
    assert independent(a, b)
    assert independent(a[::2], a[1::2])
    assert independent(a[1:], b[:-1]) or np.ndim(first["seed"])  # per-row shifts are the same keys
    assert not independent(a, np.where(STEPS % 10, b, a))


@pytest.mark.parametrize("algorithm", ["inverse_cdf", "rejection"])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 1.5},
        {"top_k": 9},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 12, "top_p": 0.6, "filter_order": "joint"},
    ],
)
def test_tokens_follow_the_distribution(bulk, rng, filters, algorithm):
    logits = rng.standard_normal((1, 40), np.float32)
    out = bulk(logits, indices=STEPS * 0, seed=5, algorithm=algorithm, **filters)
    assert fits(out.tokens, reference.probs(logits, **filters)[0])
    warmer = filters | {"temperature": 1.25 * filters.get("temperature", 1)}
    assert not fits(out.tokens, reference.probs(logits, **warmer)[0])


def test_the_cap_on_rounds_keeps_the_distribution(bulk, rng):
    logits = rng.standard_normal((1, 40), np.float32)
    draws = {"indices": STEPS * 0, "seed": 5, "top_k": 4}
    out = bulk(logits, algorithm="rejection", max_rounds=1, **draws)
    assert set(out.rounds) == {1, 2}
    assert fits(out.tokens, reference.probs(logits, top_k=4)[0])
    fell_back = out.rounds == 2
    assert (out.tokens[fell_back] == bulk(logits, **draws).tokens[fell_back]).all()


def test_rejection_reports_its_rounds(sampler):
    logits = rows_of([0] * 64, [0] * 64, [0] * 64, [np.nan] * 64)
    out = sampler(
        logits, temperature=[1, 1, 0, 1], top_k=[0, 1, 0, 0], algorithm="rejection", seed=1
    )
    assert out.tokens[1:].tolist() == [0, 0, -1]
    assert out.rounds[[0, 2, 3]].tolist() == [1, 0, 0]
    assert 1 < out.rounds[1] < 20

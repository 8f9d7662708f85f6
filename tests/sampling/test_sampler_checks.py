"""`testbed check sampler` passes sound samplers, names conventions, and catches wrong ones."""

import numpy as np
import pytest

import testbed
from testbed.adapters import samplers as peers
from testbed.checks.sampler import assert_sampler, check_sampler
from testbed.checks.sampler.statistics import smallest_bias, wrong_frequency
from testbed.cli import main
from testbed.sampling import declare
from tests.support.sampling import INF

QUICK = {"draws": 20_000}


def ours(logits, **parameters):
    return testbed.sample(logits, **parameters)


def plain_float32(logits, temperature=1.0, top_k=0, uniforms=None):
    """As people write one: float32 throughout, ties kept, no care for NaN."""
    temperature = np.reshape(temperature, (-1, 1)).astype(np.float32)
    vocab, k = logits.shape[1], np.broadcast_to(top_k, len(logits))
    k = np.where(temperature[:, 0] == 0, 1, np.where(k > 0, np.minimum(k, vocab), vocab))
    floor = np.sort(logits)[np.arange(len(logits)), vocab - k, None]
    scaled = (logits - logits.max(1, keepdims=True)) / np.where(temperature, temperature, 1)
    sums = np.where(logits >= floor, np.exp(scaled), 0).cumsum(1)
    return (sums > uniforms[:, None] * sums[:, -1:]).argmax(1)


def verdicts(sampler, **options):
    return {each.check: each.verdict for each in check_sampler(sampler, **QUICK, **options)}


def test_our_sampler_passes_every_check(bulk, backend):
    assert set(verdicts(peers.adapter(backend)).values()) == {"passed"}


def test_conventions_and_rounding_are_told_from_faults():
    found = verdicts(plain_float32)
    assert "FAILED" not in found.values()
    assert (found["ties"], found["NaN isolation"]) == ("convention", "convention")
    assert found["tails"] == "rounding"
    with pytest.raises(AssertionError, match="keep_all for"):
        assert_sampler(plain_float32, only=["ties"], strict=True)


@pytest.mark.parametrize(("error", "verdict"), [(6e-6, "rounding"), (2e-3, "FAILED")])
def test_a_cut_may_move_by_rounding_and_no_more(error, verdict):
    def imprecise(logits, top_p=1.0, seed=None):
        return ours(logits, top_p=np.minimum(np.add(top_p, error), 1), seed=seed)

    assert verdicts(imprecise, only=["kept set"]) == {"kept set": verdict}


def test_a_declared_convention_is_binding():
    def joint(logits, **parameters):
        return ours(logits, filter_order="joint", **parameters)

    assert verdicts(joint, only=["kept set"]) == {"kept set": "convention"}
    with pytest.raises(AssertionError, match="'joint' would explain it"):
        assert_sampler(declare(filter_order="top_k_first")(joint), only=["kept set"])
    keeps_ties = declare(ties="lowest_id")(
        lambda logits, top_k, uniforms: plain_float32(logits, 1, top_k, uniforms)
    )
    assert verdicts(keeps_ties, only=["ties"]) == {"ties": "FAILED"}


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_adapters_on_the_cpu(name):
    pytest.importorskip(name)
    found = verdicts(peers.adapter(name), only=["distribution", "ties", "strides", "NaN isolation"])
    assert "FAILED" not in found.values()
    assert found["ties"] == "convention"


def top_p_too_low(logits, top_p=1.0, **rest):
    return ours(logits, top_p=np.where(np.less(top_p, 1), np.multiply(top_p, 0.89), 1), **rest)


def top_k_too_high(logits, top_k=0, **rest):
    return ours(logits, top_k=top_k + (np.asarray(top_k) > 1), **rest)


def first_rows_top_k(logits, top_k=0, **rest):
    return ours(logits, top_k=np.ravel(top_k)[0], **rest)


def drops_partial_tile(logits, **rest):
    return ours(logits[:, : logits.shape[1] // 16 * 16 or None], **rest)


def chokes_on_long_rows(logits, **rest):
    assert logits.shape[1] <= 2048
    return ours(logits, **rest)


def too_warm(logits, temperature=1.0, **rest):
    return ours(logits, temperature=temperature * 1.2, **rest)


def drops_the_tail(logits, min_p=0.0, **rest):
    return ours(logits, min_p=np.maximum(min_p, 1e-5), **rest)


def drops_all_ties(logits, **rest):
    return ours(np.where(logits == 2, np.float32(-9), logits), **rest)


def lookup_meets_u(logits, uniforms):
    sums = testbed.probs(logits).cumsum(1, dtype=float)
    return (sums >= uniforms[:, None] * sums[:, -1:]).argmax(1)


def greedy_drops_bans(logits, temperature=1.0, allowed_bitmask=None, **rest):
    return ours(
        logits,
        temperature=temperature,
        allowed_bitmask=allowed_bitmask if temperature else None,
        **rest,
    )


def logprobs_ignore_indices(logits, indices=None, logprobs=None, **rest):
    out = ours(logits, indices=indices, logprobs=logprobs, **rest)
    if logprobs == "raw":
        rows = np.arange(len(out.tokens)) % len(logits)
        return out._replace(logprobs=np.log(testbed.probs(logits)[rows, out.tokens]))
    return out


def overwrites_top_k(logits, top_k=0, **rest):
    if np.ndim(top_k):
        top_k[top_k == 0] = logits.shape[1]
    return ours(logits, top_k=top_k, **rest)


def scales_in_place(logits, temperature=1.0, **rest):
    logits /= np.where(temperature, temperature, 1).reshape(-1, 1)
    return ours(logits, temperature=np.sign(temperature), **rest)


def rows_share_a_stream(logits, seed, **rest):
    return ours(logits, seed=np.broadcast_to(seed, len(logits)), **rest)


def ignores_position(logits, position=0, **rest):
    return ours(logits, **rest)


def adds_position_to_seed(logits, seed, position=0, **rest):
    return ours(logits, seed=seed + position * (1 if np.ndim(seed) else 1000), **rest)


def stream_follows_the_slot(logits, seed, **rest):
    return ours(logits, seed=seed ^ (np.arange(len(logits)) << 40), **rest)


def assumes_contiguous(logits, **rest):
    return ours(np.lib.stride_tricks.as_strided(logits, strides=(4 * logits.shape[1], 4)), **rest)


def greedy_hides_nan(logits, temperature=1.0, **rest):
    return ours(logits, temperature=temperature, **rest).tokens if temperature else logits.argmax(1)


def nan_spreads(logits, **rest):
    return ours(logits - logits.max(), **rest)


def masked_row_runs_off_the_end(logits, **rest):
    return np.where((logits == -INF).all(1), logits.shape[1], ours(logits, **rest).tokens)


@pytest.mark.parametrize(
    ("check", "wrong", "most_logits"),
    [
        ("kept set", top_p_too_low, 6),
        ("kept set", top_k_too_high, 3),
        ("kept set", first_rows_top_k, 8),
        ("kept set", drops_partial_tile, 40),
        ("kept set", chokes_on_long_rows, 2200),
        ("distribution", too_warm, 4),
        ("tails", drops_the_tail, 1 << 14),
        ("ties", drops_all_ties, 16),
        ("uniforms", lookup_meets_u, 16),
        ("edits", greedy_drops_bans, 6),
        ("indices and logprobs", logprobs_ignore_indices, 48),
        ("inputs unchanged", overwrites_top_k, 32),
        ("inputs unchanged", scales_in_place, 32),
        ("independence", rows_share_a_stream, 32),
        ("independence", ignores_position, 32),
        ("independence", adds_position_to_seed, 32),
        ("batch invariance", stream_follows_the_slot, 32),
        ("strides", assumes_contiguous, 48),
        ("NaN isolation", greedy_hides_nan, 48),
        ("NaN isolation", nan_spreads, 48),
        ("NaN isolation", masked_row_runs_off_the_end, 48),
    ],
)
def test_a_wrong_sampler_is_caught_on_a_small_input(check, wrong, most_logits):
    (finding,) = check_sampler(wrong, only=[check], **QUICK)
    assert finding.verdict == "FAILED"
    assert ("it raised" in finding.message) == (wrong is chokes_on_long_rows)
    assert finding.example.logits.size <= most_logits


def test_the_stated_bias_is_found_and_none_is_imagined(rng):
    probs, draws = np.array([0.5, 0.3, 0.2]), 2000
    biased = probs + smallest_bias(draws) * np.array([1, -1, 0])
    assert (
        sum(bool(wrong_frequency(rng.choice(3, draws, p=biased), probs)) for _ in range(200)) > 195
    )
    assert not any(wrong_frequency(rng.choice(3, draws, p=probs), probs) for _ in range(200))


def status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    return stopped.value.code


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    source = "import testbed\ndef sound(x, **k): return testbed.sample(x, **k)\n"
    source += "def lazy(x, **k): return x.argmax(1)\nconstant = 3\n"
    source += "def unfiltered(x, **k): return testbed.sample(x, temperature=9, seed=1)\n"
    (tmp_path / "own_samplers.py").write_text(source)
    monkeypatch.chdir(tmp_path)


def test_the_check_command(own_module, capsys):
    assert status("check", "sampler", "own_samplers:sound", "--only", "ties") == 0
    assert status("check", "sampler", "own_samplers:lazy", "--only", "kept set") == 1
    assert "input: logits=[[" in capsys.readouterr().out
    for bad in (
        ["own_samplers:constant"],
        ["own_samplers:none"],
        ["nothing"],
        ["cpu", "--only", "x"],
    ):
        assert status("check", "sampler", *bad) == 2


def test_the_bench_command_checks_before_it_times(own_module, capsys, monkeypatch):
    import pandas as pd

    monkeypatch.setattr("testbed.tools.bench.clocks._CPU_BUDGET_S", 0.002)
    np.save("saved.npy", np.random.default_rng(1).standard_normal((5, 301)))
    small = ["--no-peers", "--logits", "saved.npy", "--filter", "p95,parts", "--out", "out.csv"]
    assert status("bench", "sampler", "own_samplers:sound", *small) == 0
    results = pd.read_csv("out.csv")
    assert results.sampler.tolist() == ["cpu", "own_samplers:sound"] * 2
    assert (results.ok & (results.vocab == 301) & (results.us > 0) & (results.floor_us > 0)).all()
    assert status("bench", "sampler", "own_samplers:lazy", *small) == 1
    assert "always gave the best token" in capsys.readouterr().out
    assert pd.read_csv("out.csv").us.isna().tolist() == [False, True] * 2
    assert status("bench", "sampler", "own_samplers:unfiltered", *small) == 1
    assert "outside the kept set" in capsys.readouterr().out
    for bad in ["--rows", "x"], ["--rows", "0"], ["--filter", "x"], ["--logits", "none.npy"]:
        assert status("bench", "sampler", *bad) == 2

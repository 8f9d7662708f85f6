"""The synthetic model's rows, and the kernels that must give them bit for bit."""

import numpy as np
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.models import load_model
from tests.support.rig import Rig, alone, prompt_of


@pytest.mark.parametrize("vocab", [1, 37, 40, 50257, 50260])
def test_kernels_fill_the_rows_of_the_numpy_statement(backend, vocab):
    if vocab > 100 and backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    model, seen = load_model("synthetic", vocab_size=vocab, end_token=vocab - 1, end_rate=0.4), []

    def recording(logits, **parameters):
        seen.append(logits.copy())
        return testbed.sample(logits, **parameters)

    rig = Rig(model, backend, sampler=recording)
    for slot, length in enumerate([1, 9, 70]):
        rig.admit(slot, prompt_of(length, vocab))
    for _ in range(2):
        expected = np.stack([model.logits(rig.history.get(slot)) for slot in range(3)])
        rig.run(range(3))
        np.testing.assert_array_equal(seen[-1].view(np.int32), expected.view(np.int32))


def test_a_plan_with_more_commands_and_tokens_than_usual_gets_its_kv(backend):
    """On a GPU the pool's commands then go up on their own, and the input's buffer grows."""
    length = 30_001 if backend.real else 1_500
    model, prompt = load_model("synthetic", vocab_size=64), prompt_of(length)
    rig = Rig(model, backend, blocks=length + 16, block_size=1)
    rig.admit(0, prompt)
    rig.run([0], steps=2)
    rig.run([0], steps=2)  # with the keys of all those blocks
    assert rig.holds_its_kv(0)
    assert rig.output(0) == alone(model, prompt, 4, seed=0)
    assert rig.pool.snapshot().keyed.sum() == length + 3


def test_a_batch_wider_than_a_thread_block_ends_with_its_last_row(fast_backend):
    model, rows = load_model("synthetic", vocab_size=64), 300
    rig = Rig(model, fast_backend, blocks=3 * rows, slots=rows)
    for slot in range(rows):
        rig.admit(slot, prompt_of(2), room=3 if slot == rows - 1 else 9)
    assert rig.run(range(rows), steps=5).steps == 3
    for slot in 0, 127, 128, 255, 256, rows - 1:
        assert rig.output(slot) == alone(model, prompt_of(2), 3, seed=slot)


def test_rows_follow_zipfs_law_and_share_no_best_token():
    model = load_model("synthetic", vocab_size=20_000)
    rows = np.stack([model.logits([token]) for token in range(64)])
    ranked = np.sort(rows)[:, ::-1].mean(axis=0)
    ranks = np.arange(10, 10_000)
    assert np.polyfit(np.log(ranks), ranked[ranks], 1)[0] == pytest.approx(-1 / np.log(2), abs=0.05)
    assert len(set(rows.argmax(axis=1))) >= 63
    assert np.abs(np.corrcoef(rows) - np.eye(64)).max() < 0.04


def test_a_row_depends_on_every_token_and_on_their_order():
    model, tokens = load_model("synthetic"), prompt_of(40)
    variants = [tokens, tokens[::-1], *(tokens + (np.arange(40) == i) for i in range(40))]
    assert len({model.logits(variant).tobytes() for variant in variants}) == len(variants)


def test_the_end_token_dominates_only_as_often_as_asked():
    assert load_model("synthetic").end_tokens == ()
    model = load_model("synthetic", vocab_size=4096, end_token=5, end_rate=0.25)
    ended = sum(model.logits([token]).argmax() == 5 for token in range(800))
    assert model.end_tokens == (5,)
    assert 160 < ended < 240


def test_every_token_has_text():
    model = load_model("synthetic", vocab_size=1000)
    assert model.decode(model.encode("ok END\n")) == "ok END\n"
    assert model.decode([0, 25, 26, 999]) == "azbabml"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: load_model("real"), "synthetic, lengths or hf"),
        (lambda: load_model("hf"), "needs a name"),
        (lambda: load_model("synthetic", vocab_size=0), "vocab_size"),
        (lambda: load_model("synthetic", end_token=256), "outside the vocabulary"),
        (lambda: load_model("synthetic", end_rate=0.1), "needs an end_token"),
        (lambda: load_model("synthetic", vocab_size=64).encode("z"), "needs token 122"),
    ],
)
def test_bad_settings_name_their_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        make()

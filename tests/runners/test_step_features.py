"""Everything beyond plain sampling, a request at a time, in one mixed batch."""

import numpy as np
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.core.plan import FAILED, NO_TOKEN, Sampling
from testbed.models import load_model
from testbed.runners import plug_in_sampler
from tests.support.rig import FILTERED, Rig, alone, prompt_of

MODEL = load_model("synthetic", vocab_size=40, end_token=7, end_rate=0.5)
PROMPT = prompt_of(9, vocab=40)
# Each request's settings, and the same as arguments of `testbed.sample`.
REQUESTS = [
    ({}, {}),
    ({"logit_bias": ((7, -70.0), (3, 2.5))}, {"logit_bias": {7: -70.0, 3: 2.5}}),
    ({"repetition_penalty": 40.0}, None),
    ({"presence_penalty": 30.0, "frequency_penalty": 20.0}, None),
    ({"no_repeat_ngram_size": 1}, None),
    ({"min_tokens": 6, "end_tokens": (7, 99)}, {"min_tokens": 6, "end_tokens": [7]}),
    ({"allowed_tokens": (1, 33)}, {"allowed_bitmask": np.array([[2, 2]], np.int32)}),
    ({"filter_order": "joint"}, None),
    ({"algorithm": "rejection"}, None),
]
FILTERS = {"temperature": 2.0, "top_k": 6, "top_p": 0.7}


@pytest.mark.parametrize("options", [{}, {"permute_logits": True, "graph_sizes": [16]}])
def test_each_request_gets_its_own_settings(fast_backend, options):
    rig, steps = Rig(MODEL, fast_backend, slots=len(REQUESTS), stops=False, **options), 10
    for slot, (settings, _) in enumerate(REQUESTS):
        rig.admit(slot, PROMPT, Sampling(**FILTERS, **settings), seed=5)
    for _ in range(steps):
        rig.run(range(len(REQUESTS)))
    for slot, (settings, arguments) in enumerate(REQUESTS):
        edits = settings if arguments is None else arguments
        assert rig.output(slot) == alone(MODEL, PROMPT, steps, 5, Sampling(**FILTERS), **edits)
        assert slot == 0 or rig.output(slot) != rig.output(0), f"{settings} changed nothing"


@pytest.mark.parametrize("permute_logits", [False, True])
def test_logprobs_and_embeddings_come_from_the_right_row(fast_backend, permute_logits):
    model = load_model("synthetic", vocab_size=40)
    rig = Rig(model, fast_backend, permute_logits=permute_logits)
    asked = [("raw", 0), ("raw", 3), ("processed", 4), (None, 2)]
    prompts = [prompt_of(2 + slot, vocab=40) for slot in range(5)]
    for slot, (mode, top) in enumerate(asked):
        rig.admit(slot, prompts[slot], Sampling(top_k=2, logprobs=mode, top_logprobs=top))
    rig.admit(4, prompts[4], Sampling(embedding=True))
    output = rig.run(range(5))
    tokens = output.tokens
    for slot, (mode, top) in enumerate(asked):
        logits = model.logits(prompts[slot]).astype(np.float64)
        best = np.argsort(-logits, kind="stable")[: 2 if mode == "processed" else None]
        expected = logits - np.log(np.exp(logits[best]).sum())
        logprob, top_tokens, top_logprobs = (part[0, slot] for part in output.logprobs)
        assert logprob == pytest.approx(expected[tokens[0, slot]], abs=1e-5)
        assert top_tokens[top_tokens >= 0].tolist() == best[:top].tolist()
        assert top_logprobs[top_tokens >= 0] == pytest.approx(expected[best[:top]], abs=1e-5)
    assert tokens[0, 4] == NO_TOKEN
    np.testing.assert_array_equal(output.embeddings[4], model.embedding(prompts[4]))


def test_a_nan_or_a_ban_on_everything_fails_only_its_row(fast_backend):
    rig = Rig(MODEL, fast_backend, permute_logits=True)
    nothing = Sampling(allowed_tokens=(int(PROMPT[0]),), no_repeat_ngram_size=1)
    for slot, sampling in enumerate([Sampling(temperature=0), FILTERED, nothing, FILTERED]):
        rig.admit(slot, PROMPT, sampling)
    tokens = rig.run(range(4), poisoned=[0], forced={3: 11}).tokens[0].tolist()
    assert tokens == [FAILED, *alone(MODEL, PROMPT, 1, 1), FAILED, 11]
    assert [len(rig.output(slot)) for slot in range(4)] == [0, 1, 0, 1]


def test_a_plug_in_sampler_draws_every_token_and_may_not_leave_the_vocabulary(fast_backend):
    def worst_or_wild(logits, temperature):
        return np.where(temperature == 2, logits.argmin(axis=1), 40)

    rig = Rig(MODEL, fast_backend, sampler=plug_in_sampler(worst_or_wild, "mine:worst"))
    assert not rig.runner.multi_step
    rig.admit(0, PROMPT, Sampling(temperature=2))
    rig.admit(1, PROMPT, Sampling(temperature=3))
    assert rig.run([0, 1]).tokens.tolist() == [[MODEL.logits(PROMPT).argmin(), FAILED]]
    rig.admit(2, PROMPT, Sampling(top_k=3))
    with pytest.raises(InputError, match="mine:worst does not support top_k"):
        rig.run([2])


def test_our_sampler_as_a_plug_in_gives_the_same_tokens():
    rig = Rig(MODEL, sampler=plug_in_sampler(testbed.sample, "testbed:sample"))
    rig.admit(0, PROMPT, seed=2**64 - 1)
    for _ in range(12):
        rig.run([0])
    assert rig.output(0) == alone(MODEL, PROMPT, 12, 2**64 - 1)

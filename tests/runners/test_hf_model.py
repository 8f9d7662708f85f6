"""The paged Hugging Face model against the same network run alone, on tiny random weights."""

import numpy as np
import pytest

from testbed.core.errors import InputError
from testbed.core.plan import FAILED, Sampling, WrongKvError
from testbed.models import load_model
from tests.support.rig import Rig, alone, ints, prompt_of

transformers = pytest.importorskip("transformers")

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def model(folder):
    return load_model("hf", name=folder)


def test_chunks_hits_forks_and_padding_leave_tokens_as_they_are_alone(model, backend):
    if not backend.real:
        pytest.skip("needs a GPU")
    rig = Rig(model, backend, graph_sizes=[4])
    prompts = [prompt_of(14), np.concatenate([prompt_of(14)[:9], prompt_of(2)]), prompt_of(14)]
    rig.admit(0, prompts[0], GREEDY)
    rig.run([0], chunk=9)
    assert rig.admit(1, prompts[1]) == 8
    rig.open(2, prompts[2], 14)
    rig.run([1, 0], forks=[(2, 0)])
    rig.reparent([2], [0])
    for _ in range(5):
        rig.run([0, 1, 2])
    assert rig.output(0) == alone(model, prompts[0], 6, 0, GREEDY)
    for slot in 1, 2:
        assert rig.output(slot) == alone(model, prompts[slot], 6, slot)


def test_the_pools_blocks_hold_the_keys_and_values(model):
    rig, prompt = Rig(model), prompt_of(8)
    for slot, tokens in enumerate([prompt, prompt_of(8, seed=1)]):
        rig.admit(slot, tokens, GREEDY, room=7)
    rig.run([0, 1], chunk=7)
    rig.overwrite(1, 0)
    for _ in range(6):
        rig.run([0])
    assert rig.output(0) != alone(model, prompt, 6, 0, GREEDY)
    with pytest.raises(WrongKvError):
        rig.run([0])


def test_a_transfer_carries_them_to_another_replica(model):
    prefill, decode, prompt = Rig(model), Rig(model), prompt_of(11)
    prefill.admit(0, prompt)
    prefill.run([0], chunk=10)
    decode.pool.extend(ints(1, 0), ints(5, 10))
    decode.runner.write_blocks(
        decode.pool.table(0), prefill.runner.read_blocks(prefill.pool.table(0))
    )
    decode.open(0, prompt, 10)
    for _ in range(4):
        decode.run([0])
    assert decode.output(0) == alone(model, prompt, 4, 0)


def test_embeddings_nan_and_the_saved_logits(folder, tmp_path):
    model = load_model("hf", name=folder, save_logits=tmp_path / "rows.npy")
    assert model.end_tokens == (2, 5, 9, 20)
    rig, prompts = Rig(model), [prompt_of(3), prompt_of(4), prompt_of(9)]
    for slot, sampling in enumerate([Sampling(embedding=True), GREEDY, GREEDY]):
        rig.admit(slot, prompts[slot], sampling)
    output = rig.run([0, 1, 2], chunk=4, poisoned=[1])
    rig.run([2])
    assert output.tokens[0, 1] == FAILED
    np.testing.assert_allclose(output.embeddings[0], model.embedding(prompts[0]), atol=1e-4)
    expected = [model.logits(prompt) for prompt in prompts]
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), expected, atol=1e-4)


def test_other_families_missing_models_and_bad_paths_are_refused(folder, tmp_path):
    transformers.AutoConfig.for_model("bert").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="bert family"):
        load_model("hf", name=str(tmp_path))
    with pytest.raises(InputError, match="cannot load the model"):
        load_model("hf", name=str(tmp_path / "absent"))
    with pytest.raises(InputError, match="does not exist"):
        load_model("hf", name=folder, save_logits=tmp_path / "absent" / "rows.npy")
    with pytest.raises(InputError, match="no tokenizer"):
        load_model("hf", name=folder).encode("text")

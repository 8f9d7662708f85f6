"""Every runner gives each sequence the tokens of its run alone, however the steps are cut."""

import numpy as np
import pytest

from testbed.core.errors import InputError, InvariantError
from testbed.core.plan import FAILED, NO_TOKEN, Sampling, WrongKvError
from testbed.models import load_model
from testbed.runners.staging import StagedBatch
from tests.support.rig import FILTERED, Rig, alone, ints, prompt_of

MODEL = load_model("synthetic", vocab_size=67)


def test_a_prefill_and_a_span_equal_the_run_alone(backend):
    rig, prompts = Rig(MODEL, backend), [prompt_of(70), prompt_of(1)]
    for slot, prompt in enumerate(prompts):
        rig.admit(slot, prompt)
    tokens = rig.run([0, 1], steps=2).tokens
    for slot, prompt in enumerate(prompts):
        assert tokens[:, slot].tolist() == rig.output(slot) == alone(MODEL, prompt, 2, slot)
        assert rig.holds_its_kv(slot)


@pytest.mark.parametrize("block_size", [1, 5, 16])
@pytest.mark.parametrize("graph_sizes", [(), (2, 4)])
def test_tokens_do_not_depend_on_chunks_spans_or_padding(fast_backend, block_size, graph_sizes):
    rig = Rig(MODEL, fast_backend, 400, block_size, graph_sizes=graph_sizes)
    settings = [FILTERED, Sampling(temperature=0), Sampling(), Sampling(min_p=0.1), FILTERED]
    prompts = [prompt_of(length) for length in (37, 1, 16, 150, 2)]
    for slot, prompt in enumerate(prompts):
        rig.admit(slot, prompt, settings[slot], seed=2**64 - 1 - slot)
    first = rig.run(range(5), chunk=16).tokens[0]
    assert (first == NO_TOKEN).tolist() == [True, False, False, True, False]
    for slots, steps in ([4, 3, 2, 1, 0], 3), ([0, 1, 2], 4), ([3], 1), ([1, 4, 0, 3], 2), ([2], 3):
        rig.run(slots, steps)
    for slot, prompt in enumerate(prompts):
        found = rig.output(slot)
        assert found == alone(MODEL, prompt, len(found), 2**64 - 1 - slot, settings[slot])
        assert len(found) >= 6
        assert rig.holds_its_kv(slot)


def test_a_row_may_hit_blocks_that_a_later_row_writes_in_the_same_step(fast_backend):
    rig, prompt = Rig(MODEL, fast_backend), prompt_of(13)
    rig.admit(0, prompt)
    rig.pool.extend(ints(0), ints(13))
    rig.pool.insert(ints(0), ints(13), prompt)
    assert rig.admit(1, prompt) == 12
    rig.pool.extend(ints(1), ints(1))
    plan = rig.plan([1, 0])
    rig.take(plan, rig.runner.execute(plan))
    assert [rig.output(0), rig.output(1)] == [alone(MODEL, prompt, 1, seed) for seed in (0, 1)]


def test_forks_draw_from_their_parents_logits_and_then_part(fast_backend):
    rig, prompt = Rig(MODEL, fast_backend), prompt_of(6)
    rig.admit(0, prompt)
    for child in 1, 2:
        rig.open(child, prompt, len(prompt))
    assert rig.run([0], forks=[(1, 0), (2, 0)]).tokens.shape == (1, 3)
    rig.reparent([1, 2], [0, 0])
    rig.run([0, 1, 2], steps=7)
    outputs = [rig.output(slot) for slot in range(3)]
    assert outputs == [alone(MODEL, prompt, 8, seed) for seed in range(3)]
    assert len(set(map(tuple, outputs))) == 3


def test_a_skipped_copy_is_named_by_position_and_block(backend):
    rig = Rig(MODEL, backend)
    rig.admit(0, prompt_of(6), Sampling(temperature=0))
    rig.run([0])
    rig.reparent([1], [0], copy=False)
    rig.open(1, rig.history.get(0).copy(), 6)
    with pytest.raises(WrongKvError) as caught:
        rig.run([1])
    error = caught.value
    assert (error.slot, error.position, error.block) == (1, 4, rig.pool.table(1)[1])


def test_an_overwritten_block_changes_tokens_and_is_named_when_its_row_ends(fast_backend):
    rig, prompt = Rig(MODEL, fast_backend), prompt_of(8)
    rig.admit(0, prompt, room=32)
    rig.admit(1, prompt_of(8, seed=1))
    rig.run([0, 1])
    rig.overwrite(1, 0)
    rig.run([0], steps=30)
    assert rig.output(0) != alone(MODEL, prompt, 31, 0)
    with pytest.raises(WrongKvError, match="position 0"):
        rig.run([1, 0])


@pytest.mark.parametrize("copied", [3, 2])
def test_kv_moves_between_replicas_and_a_short_transfer_is_caught(fast_backend, copied):
    prefill, decode, prompt = Rig(MODEL, fast_backend), Rig(MODEL, fast_backend), prompt_of(11)
    prefill.admit(0, prompt)
    prefill.run([0], chunk=10)
    decode.admit(5, prompt_of(9, seed=3))  # so that block ids differ
    decode.run([5])
    decode.pool.extend(ints(0), ints(10))
    sources, targets = prefill.pool.table(0)[:copied], decode.pool.table(0)[:copied]
    decode.runner.write_blocks(targets, prefill.runner.read_blocks(sources))
    decode.open(0, prompt, 10)
    if copied == 3:
        decode.run([0], steps=5)
        assert decode.output(0) == alone(MODEL, prompt, 5, 0)
    else:
        with pytest.raises(WrongKvError, match="position 8"):
            decode.run([0], steps=5)


def test_padding_that_keeps_old_rows_is_noticed(fast_backend):
    class Stale(StagedBatch):
        def clear(self, start, stop):
            pass

    rig = Rig(MODEL, fast_backend, graph_sizes=[2], batch_type=Stale)
    for slot in 0, 1:
        rig.admit(slot, prompt_of(1, seed=slot))
    rig.run([0, 1])
    rig.release(1)
    rig.admit(1, prompt_of(5))
    rig.run([1], chunk=4)
    rig.run([0])
    assert rig.holds_its_kv(0) and not rig.holds_its_kv(1)


def test_a_span_longer_than_the_buffers_so_far(fast_backend):
    rig, prompt = Rig(MODEL, fast_backend, 600, 16, graph_sizes=[4]), prompt_of(5000)
    rig.admit(0, prompt)
    rig.run([0])
    rig.run([0], steps=300 if fast_backend.real else 17)
    assert rig.output(0) == alone(MODEL, prompt, len(rig.output(0)), 0)


def test_each_lane_reads_the_last_span(fast_backend):
    rig = Rig(MODEL, fast_backend, graph_sizes=[4])
    lanes = [rig.runner.lane() for _ in range(2)]
    for slot in range(3):
        rig.admit(slot, prompt_of(3 + slot))
    for options in {"chunk": 4}, {"steps": 3}, {"poisoned": [1]}:
        tokens = rig.run(range(3), **options).tokens
        for column in range(3):
            assert lanes[column % 2].read(column).tolist() == tokens[:, column].tolist()
    for lane in lanes:
        lane.close()


def test_lengths_gives_the_same_tokens_by_spans_steps_and_forks():
    model = load_model("lengths", vocab_size=1000)
    rig, prompt = Rig(model), prompt_of(6)
    rig.admit(0, prompt, seed=2**64 - 1)
    rig.open(1, prompt, len(prompt), Sampling(top_logprobs=2))
    assert rig.run([0], chunk=2).tokens.tolist() == [[NO_TOKEN]]
    assert rig.run([0], forks=[(1, 0)]).logprobs.top_logprobs[0, 1].tolist() == [0, -np.inf]
    rig.reparent([1], [0])
    rig.run([0], steps=9)
    assert rig.run([0, 1], poisoned=[0]).tokens[0, 0] == FAILED
    assert rig.output(0) == model.tokens(2**64 - 1, 10).tolist()
    assert rig.output(1) == model.tokens(1, 2).tolist()
    assert len(set(rig.output(0))) > 8


def test_a_row_that_asks_for_tokens_it_lacks_is_an_error_and_not_a_stray_write():
    rig = Rig(MODEL)
    rig.admit(0, prompt_of(14))
    plan = rig.plan([0])
    plan.counts += 1
    with pytest.raises(InvariantError, match="has 14 tokens, but is to compute 15"):
        rig.runner.execute(plan)
    with pytest.raises(InputError, match="graph_sizes"):
        Rig(MODEL, graph_sizes=[0])

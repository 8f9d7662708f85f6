"""What a span costs the runner: once, and for each of its steps."""

import pytest

from testbed.core.plan import Sampling
from testbed.models import load_model
from tests.support.rig import Rig, alone, prompt_of

SAMPLING = Sampling(top_k=50, top_p=0.9)
PROMPT_LEN = 1100  # about the mean of the Azure conversation trace, whose mean batch is 9 rows


def repeatable_span(rig, rows, steps):
    """Prefill `rows` sequences; the result runs a span of up to `steps` from there, every time."""
    for slot in range(rows):
        rig.admit(slot, prompt_of(PROMPT_LEN, seed=slot), SAMPLING)
    rig.run(range(rows))
    plan = rig.plan(range(rows))
    rig.pool.extend(plan.slots, plan.counts * steps)
    rig.runner.execute(plan)
    states = rig.runner.states
    records, lengths = states.records.view("u1"), rig.history.lengths
    states.records["computed"][:rows] = plan.computed
    saved = records.copy()

    def run(steps):
        records[:], states.history.lengths[:], plan.max_steps = saved, lengths, steps
        return rig.runner.execute(plan).tokens

    return run


@pytest.mark.parametrize("vocab", [256, 128_256])
@pytest.mark.parametrize(("rows", "padded"), [(1, False), (9, False), (9, True), (64, False)])
def test_synthetic_span(timed, record, backend, vocab, rows, padded):
    if not backend.real:
        pytest.skip("needs a GPU")
    model, steps = load_model("synthetic", vocab_size=vocab), 41
    rig = Rig(model, backend, 8192, 16, rows, graph_sizes=[16] if padded else [])
    run = repeatable_span(rig, rows, steps)
    assert run(steps)[:3, 0].tolist() == alone(model, prompt_of(PROMPT_LEN), 4, 0, SAMPLING)[1:]
    timing = {"rounds": 3 if backend == "cpu" and vocab > 256 else 20, "clock": "wall"}
    case = {"vocab": vocab, "rows": rows, "padded": padded}
    one = timed("runner.span_of_one_step", backend, lambda: run(1), "us", **timing, **case).value
    many = timed("runner.span", backend, lambda: run(steps), "us", **timing, **case, steps=steps)
    record("runner.further_step", backend, (many.value - one) / (steps - 1), "us", **case)


def test_lengths_span(timed):
    run = repeatable_span(Rig(load_model("lengths"), "cpu", 1024, 16, 9), 9, 12)
    timed("runner.lengths_span", "cpu", lambda: run(12), "us", rounds=200, rows=9, steps=12)

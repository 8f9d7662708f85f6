"""What a span costs the runner: once, and for each of its steps."""

import pytest

from testbed.core.plan import Sampling, Span
from testbed.models import load_model
from tests.support.rig import Rig, alone, prompt_of

SAMPLING = Sampling(top_k=50, top_p=0.9)
PROMPT_LEN = 1100  # about the mean of the Azure conversation trace, whose mean batch is 9 rows


def repeatable_span(rig, rows, steps):
    """Prefill `rows` sequences; the result runs a span of up to `steps` from there, every time."""
    for slot in range(rows):
        rig.admit(slot, prompt_of(PROMPT_LEN, seed=slot), SAMPLING, room=steps + 1)
    rig.run(range(rows))
    slots, counts = rig.extend(range(rows), steps)
    state = rig.sequences.records.view("u1")
    saved = state.copy()

    def run(steps):
        state[:] = saved
        rig.runner.run(Span(slots, counts, steps))

    return run


@pytest.mark.parametrize("vocab", [256, 128_256])
@pytest.mark.parametrize(("rows", "padded"), [(1, False), (9, False), (9, True), (64, False)])
def test_synthetic_span(timed, record, backend, vocab, rows, padded):
    if not backend.real:
        pytest.skip("needs a GPU")
    model, steps = load_model("synthetic", vocab_size=vocab), 41
    rig = Rig(model, backend, 8192, 16, rows, graph_sizes=[16] if padded else [])
    run = repeatable_span(rig, rows, steps)
    run(steps)
    assert rig.output(0)[:4] == alone(model, prompt_of(PROMPT_LEN), 4, 0, SAMPLING)
    timing = {"rounds": 3 if backend == "cpu" and vocab > 256 else 20, "clock": "wall"}
    case = {"vocab": vocab, "rows": rows, "padded": padded}
    one = timed("runner.span_of_one_step", backend, lambda: run(1), "us", **timing, **case).value
    many = timed("runner.span", backend, lambda: run(steps), "us", **timing, **case, steps=steps)
    record("runner.further_step", backend, (many.value - one) / (steps - 1), "us", **case)


def test_whole_table_check(timed, backend):
    if not backend.real:
        pytest.skip("needs a GPU")
    rig = Rig(load_model("synthetic"), backend, 128, 16)
    repeatable_span(rig, 1, 1)
    timing = {"rounds": 200, "clock": "wall"}
    timed("runner.verify", backend, lambda: rig.runner.verify(0), "us", **timing, tokens=PROMPT_LEN)


def test_lengths_span(timed):
    run = repeatable_span(Rig(load_model("lengths"), "cpu", 1024, 16, 9), 9, 12)
    timed("runner.lengths_span", "cpu", lambda: run(12), "us", rounds=200, rows=9, steps=12)

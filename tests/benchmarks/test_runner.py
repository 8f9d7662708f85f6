"""What a span costs the runner: once, and for each of its steps."""

import time

import pytest

from testbed.core.plan import Sampling, Span
from testbed.models import load_model
from tests.support.rig import Rig, alone, prompt_of

SAMPLING = Sampling(top_k=50, top_p=0.9)
PROMPT_LEN = 1100  # about the mean of the Azure conversation trace, whose mean batch is 9 rows


def best_us(call, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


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
def test_synthetic_span(record, backend, vocab, rows, padded):
    if not backend.real:
        pytest.skip("needs a GPU")
    model, steps = load_model("synthetic", vocab_size=vocab), 41
    rig = Rig(model, backend, 8192, 16, rows, graph_sizes=[16] if padded else [])
    run = repeatable_span(rig, rows, steps)
    run(steps)
    assert rig.output(0)[:4] == alone(model, prompt_of(PROMPT_LEN), 4, 0, SAMPLING)
    repeats = 3 if backend == "cpu" and vocab > 256 else 20
    one, many = (best_us(lambda n=n: run(n), repeats) for n in (1, steps))
    case = {"vocab": vocab, "rows": rows, "padded": padded}
    record("runner.span_of_one_step", backend, one, "us", **case)
    record("runner.further_step", backend, (many - one) / (steps - 1), "us", **case)


def test_whole_table_check(record, backend):
    if not backend.real:
        pytest.skip("needs a GPU")
    rig = Rig(load_model("synthetic"), backend, 128, 16)
    repeatable_span(rig, 1, 1)
    time_us = best_us(lambda: rig.runner.verify(0), 200)
    record("runner.verify", backend, time_us, "us", tokens=PROMPT_LEN)


def test_lengths_span(record):
    run = repeatable_span(Rig(load_model("lengths"), "cpu", 1024, 16, 9), 9, 12)
    record("runner.lengths_span", "cpu", best_us(lambda: run(12), 200), "us", rows=9, steps=12)

"""Digests, logprobs, text and chunks stay those of the first release, on every back end.

`mixed-N` come from that release's fuzzer. `long-N` have many long requests with end tokens,
stops, penalties and logprobs. Both run without `checks: full`, and so in multi-step spans.
"""

import pytest

from tests.pins.pinned import generated, measure, pins

PINS = pins()
BUNDLED = [name for name in PINS if name not in generated()]
GROUPS = 8
# Where a stand-in plays the GPU, only a few small scenarios are affordable.
SMALL = ["mixed-18", "mixed-47", "mixed-93"]


def changed(names, backend="cpu", overrides=None):
    """The pins that no longer hold, by scenario."""
    found = {name: measure(name, backend, overrides).items() - PINS[name].items() for name in names}
    return {name: sorted(dict(wrong)) for name, wrong in found.items() if wrong}


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_scenario_gives_its_pinned_results_on_the_cpu(name):
    assert changed([name]) == {}


@pytest.mark.parametrize("group", range(GROUPS))
def test_generated_scenarios_give_their_pinned_results_on_the_cpu(group):
    assert changed(list(generated())[group::GROUPS]) == {}


def test_single_steps_give_the_pinned_results_on_the_cpu():
    assert changed(list(generated())[::15], overrides={"scheduler.max_span": 1}) == {}


def test_a_gpu_back_end_gives_the_pinned_results(gpu_backend):
    assert changed(list(generated())[::7] if gpu_backend.real else SMALL, gpu_backend) == {}

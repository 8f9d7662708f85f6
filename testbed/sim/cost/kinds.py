"""From the scenario's `cost` section to a cost model."""

from pathlib import Path

from testbed.scenario.cost_schema import Constant, Roofline
from testbed.scenario.presets import gpu_preset, model_shape
from testbed.scenario.schema import Scenario
from testbed.sim.cost.measured import read_sampler_times, read_tables
from testbed.sim.cost.model import Cost, Curve, add_curves


def make_cost(scenario: Scenario) -> Cost:
    section = scenario.cost
    sampler = read_sampler_times(section.sampler) if section.sampler else None
    if isinstance(section, Constant):
        return Cost(_flat(section.step_ms), sampler or _flat(0))
    if isinstance(section, Roofline):
        return _roofline(section, sampler or _flat(0))
    by_tokens, by_sequences, attention = read_tables(Path(section.path), section.layers, sampler)
    return Cost(
        add_curves(by_tokens, _flat(section.overhead_ms)), by_sequences, attention=attention
    )


def _flat(milliseconds: float) -> Curve:
    return Curve([0, 1], [milliseconds * 1e6] * 2)


def _roof(read_ns: float, each_ns: float) -> Curve:
    """The larger of one read of the weights and the arithmetic for each of n items."""
    ridge = read_ns / each_ns
    return Curve([0, ridge, 2 * ridge], [read_ns, read_ns, 2 * read_ns])


def _roofline(section: Roofline, sampler: Curve) -> Cost:
    gpu, model = gpu_preset(section.gpu), model_shape(section.model)
    flops_per_ns = (section.tflops or gpu.tflops) * 1e3 * section.compute_efficiency
    bytes_per_ns = (section.bandwidth_gb_s or gpu.bandwidth_gb_s) * section.memory_efficiency
    flops_per_ns *= section.tensor_parallel
    bytes_per_ns *= section.tensor_parallel

    def multiply(stored: int, used: int) -> Curve:
        return _roof(stored * model.item_bytes / bytes_per_ns, 2 * used / flops_per_ns)

    layers = multiply(model.layer_weights(model.experts), model.layer_weights(model.active_experts))
    head = model.hidden * model.vocab_size
    return Cost(
        add_curves(layers, _flat(section.overhead_ms)),
        add_curves(multiply(head, head), sampler),
        read_ns=model.kv_bytes_per_token / bytes_per_ns,
        pair_ns=4 * model.layers * model.heads * model.head_size / flops_per_ns,
    )

"""A step's time from a model's sizes and a GPU's peak rates."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from testbed.scenario.cost_schema import GpuLink, Roofline
from testbed.scenario.deployment import Deployment
from testbed.scenario.presets import gpu_preset, model_shape
from testbed.scenario.shapes.quantisation import KV_BYTES, WEIGHT_BYTES
from testbed.scenario.shapes.shape import Experts
from testbed.sim.cost.curves import Curve, Floats, add_curves, line
from testbed.sim.cost.model import NO_WINDOW, AttentionLayers, Kernels


class Constants(NamedTuple):
    """`python -m testbed.tools.fit_roofline` fits these, and the scenario's two efficiencies."""

    layer_us: float = 63.6  # the launches and small kernels of a layer, however few its tokens
    expert_layer_us: float = 21.4  # more for a layer with experts: routing and sorting
    expert_read_share: float = 0.877  # of the dense layers' bandwidth, at which experts are read
    dispatch_passes: float = 9.81  # over a token's activations, for each expert that it is sent to
    link_efficiency: float = 0.472  # the share of a preset's link that an all-reduce reaches


FITTED = Constants()
HOP_US = 0.5
# Half the bits double the peak, but activations have to be converted and results scaled.
NARROW_GAIN = 1.3

# Each about a fifth above the last. Beyond them every curve is straight.
_SIZES = np.unique([(base << shift) // 4 for shift in range(17) for base in (4, 5, 6, 7)])


def roofline_kernels(
    section: Roofline,
    deployment: Deployment,
    windows: Sequence[int | None] = (),
    constants: Constants = FITTED,
) -> Kernels:
    """`windows` divide the layers evenly among them, in place of the model's own."""
    model, formats, gpu, gpus = (
        deployment.model,
        deployment.weights,
        deployment.gpu,
        deployment.gpus,
    )
    flops_per_ns, bytes_per_ns = _rates(section)

    def multiply(read_bytes: float | Floats, *used: tuple[int, str]) -> Floats:
        flops = sum(2 * weights / _gain(name, gpu.narrowest_bits) for weights, name in used)
        read_ns, work_ns = read_bytes / bytes_per_ns, _SIZES * (flops / flops_per_ns)
        return np.maximum(read_ns, work_ns) / gpus

    dense = (model.mixer_weights, formats.mixers), (model.mlp_weights, formats.mlps)
    # An indexer of sparse attention launches about as many small kernels as a whole layer.
    layers = model.blocks / 2 + sum(layer.indexer.heads > 0 for layer in model.attention)
    layers_ns = multiply(deployment.dense_bytes, *dense) + 1e3 * constants.layer_us * layers
    if model.expert_layers:
        each, active = model.expert_layers * model.experts.weights_each, model.experts.active
        read = _touched(model.experts) * each * WEIGHT_BYTES[formats.experts]
        layers_ns += multiply(read / constants.expert_read_share, (active * each, formats.experts))
        # Every GPU moves every token's activations, since it has a slice of every expert.
        moved = _SIZES * (active * 2 * model.hidden * constants.dispatch_passes)
        layers_ns += model.expert_layers * (1e3 * constants.expert_layer_us + moved / bytes_per_ns)
    reached = gpu.link_gb_s * constants.link_efficiency
    link = section.link or GpuLink(gb_per_s=reached, latency_us=HOP_US)
    head_ns = multiply(2 * model.head_weights, (model.head_weights, "bf16"))
    states_ns = _SIZES * (2 * model.state_bytes / gpus / bytes_per_ns)  # read, and written back
    return Kernels(
        add_curves(Curve(_SIZES, layers_ns), all_reduces(link, gpus, model.hidden, model.blocks)),
        Curve(_SIZES, head_ns + states_ns),
        _attention(deployment, windows, flops_per_ns, bytes_per_ns),
    )


def all_reduces(link: GpuLink, gpus: int, hidden: int, count: int) -> Curve:
    """Round a ring twice, with one GPU's share of the 16-bit activations in each hop."""
    hops = count * 2 * (gpus - 1)
    return line(hops * link.latency_us * 1e3, hops * 2 * hidden / gpus / link.gb_per_s)


def _rates(section: Roofline) -> tuple[float, float]:
    """What one GPU reaches in a nanosecond: 16-bit operations, and bytes."""
    gpu = gpu_preset(section.gpu)
    return (
        (section.tflops or gpu.tflops) * 1e3 * section.compute_efficiency,
        (section.bandwidth_gb_s or gpu.bandwidth_gb_s) * section.memory_efficiency,
    )


def _gain(weights: str, narrowest_bits: int) -> float:
    """Weights that the GPU cannot multiply as they are, are widened to 16 bits first."""
    if weights == "fp4" and narrowest_bits == 4:
        return NARROW_GAIN * NARROW_GAIN
    return NARROW_GAIN if weights == "fp8" and narrowest_bits <= 8 else 1.0


def _touched(experts: Experts) -> Floats:
    """How many experts a batch of each size needs, if every token picks its own at random."""
    missed, factor = np.ones(len(_SIZES)), 1 - experts.active / experts.total
    for bit in range(int(_SIZES[-1]).bit_length()):  # libraries round `pow` differently
        missed[(_SIZES >> bit) & 1 == 1] *= factor
        factor *= factor
    return experts.total * (1 - missed)


def _attention(
    deployment: Deployment, windows: Sequence[int | None], flops_per_ns: float, bytes_per_ns: float
) -> list[AttentionLayers]:
    gpus, times = deployment.gpus, defaultdict[int, Floats](lambda: np.zeros(3))
    for layer, count in Counter(deployment.model.attention).items():
        read_ns = layer.values_per_gpu(gpus) * KV_BYTES[deployment.kv] / bytes_per_ns
        product_ns = 2 * layer.heads / gpus / flops_per_ns
        each = [read_ns, layer.decode_products * product_ns, layer.prefill_products * product_ns]
        for window in windows or [layer.window or layer.top_k]:
            times[window or NO_WINDOW] += np.array(each) * count / (len(windows) or 1)
        if size := layer.indexer.key_values:  # every GPU runs all of its heads, in fp8
            pair_ns = 2 * layer.indexer.heads * size / flops_per_ns / NARROW_GAIN
            times[NO_WINDOW] += np.array([size / bytes_per_ns, pair_ns, pair_ns]) * count
    return [AttentionLayers(window, *each) for window, each in times.items()]


def version_1_kernels(section: Roofline) -> Kernels:
    """All experts are read in every step, and GPUs share it evenly and at no cost."""
    model = model_shape(section.model)
    flops_per_ns, bytes_per_ns = (rate * section.tensor_parallel for rate in _rates(section))

    def multiply(stored: int, used: int) -> Curve:
        read_ns = stored * 2 / bytes_per_ns
        ridge = read_ns / (2 * used / flops_per_ns)
        return Curve([0, ridge, 2 * ridge], [read_ns, read_ns, 2 * read_ns])

    pair_ns = 4 * model.layers * model.heads * model.head_size / flops_per_ns
    head_weights = model.hidden * model.vocab_size
    return Kernels(
        multiply(model.layer_weights(model.experts), model.layer_weights(model.active_experts)),
        multiply(head_weights, head_weights),
        [AttentionLayers(NO_WINDOW, model.kv_bytes_per_token / bytes_per_ns, pair_ns, pair_ns)],
    )

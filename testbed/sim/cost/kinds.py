"""From the scenario's `cost` section to a cost model."""

from testbed.scenario.cost_schema import Constant, Tables
from testbed.scenario.deployment import Deployment
from testbed.scenario.engine_schema import Window
from testbed.scenario.presets import model_shape
from testbed.scenario.schema import Scenario
from testbed.sim.cost.curves import Curve, add_curves, line
from testbed.sim.cost.measured import read_sampler_times, read_tables
from testbed.sim.cost.model import Cost, Kernels
from testbed.sim.cost.profile import Profile
from testbed.sim.cost.roofline import all_reduces, roofline_kernels, version_1_kernels


def make_cost(scenario: Scenario) -> Cost:
    section, speculative = scenario.cost, scenario.speculative
    sampler = read_sampler_times(section.sampler) if section.sampler else None
    drafts = speculative.draft_tokens if speculative else 0
    if isinstance(section, Constant):
        return Cost(Kernels(line(section.step_ms * 1e6), sampler or line(0)), drafts=drafts)
    if isinstance(section, Tables):
        kernels, layers = _tables(section, sampler, drafts, scenario.version), section.layers
    else:
        if scenario.version == 1:
            kernels = version_1_kernels(section)
            layers = model_shape(section.model).layers
        else:
            deployment = Deployment.of(section)
            kernels = roofline_kernels(section, deployment, borrowed_windows(scenario, deployment))
            layers = deployment.model.layers
        kernels = kernels._replace(
            by_sequences=add_curves(kernels.by_sequences, sampler or line(0))
        )

    host_ns, host_hides = section.overhead_ms * 1e6, scenario.scheduler.steps_in_flight > 1
    if scenario.version == 1 and not (host_hides or drafts):  # rounded as its stored runs were
        kernels = kernels._replace(by_tokens=add_curves(kernels.by_tokens, line(host_ns)))
        host_ns = 0
    # A drafter is taken to be one more layer, as EAGLE and multi-token prediction are.
    drafter_share = 1 / layers if speculative and speculative.method is None else 0.0
    return Cost(kernels, host_ns, host_hides, drafts, drafter_share)


def borrowed_windows(scenario: Scenario, deployment: Deployment) -> list[int | None]:
    """Those of `model.kv_groups`, if it has some and the priced model has none."""
    groups = [group for group in scenario.model.kv_groups if group != "mamba"]
    windows = [group.window if isinstance(group, Window) else None for group in groups]
    own = any(layer.window for layer in deployment.model.attention)
    return windows if any(windows) and not own else []


def _tables(section: Tables, sampler: Curve | None, drafts: int, version: int) -> Kernels:
    profile = Profile.of(section)
    by_tokens, by_sequences, attention = read_tables(
        profile.folder, section.layers, sampler, 1 + drafts, version
    )
    if section.link and section.hidden_size:
        communication = all_reduces(
            section.link, profile.gpus, section.hidden_size, 2 * section.layers
        )
        by_tokens = add_curves(by_tokens, communication)
    skew = (version > 1 and profile.skew()) or 0.0
    return Kernels(
        by_tokens, by_sequences, attention=attention, skew=skew, chunks_apart=version > 1
    )

"""Small simulations for tests: 10 ms steps, blocks of 16, and every invariant on."""

import testbed
from testbed.scenario.read import scenario_data
from testbed.scenario.yaml_io import dump_yaml


def request(name, prompt_len=16, max_tokens=16, **keys):
    prompt = {} if "prompt" in keys else {"prompt_len": prompt_len}
    return {"id": name, "max_tokens": max_tokens, **prompt, **keys}


def simulate(*requests, backend="cpu", **sections):
    scenario = {
        "cost": {"kind": "constant", "step_ms": 10},
        "pool": {"num_blocks": 64},
        "checks": "full",
        "workload": {"requests": list(requests)},
    }
    return testbed.run(scenario | sections, backend, allow_plugins=True)


def column(run, name):
    """A column of the results by id: one value, or a list for an id with several rows."""
    rows = run.requests.sort_values(["submission", "sample"])
    plain = rows[name].map(lambda value: value.tolist() if hasattr(value, "tolist") else value)
    found = {key: values.tolist() for key, values in plain.groupby(rows["id"])}
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}


def digests(run):
    return run.summary["digest"], run.summary["token_digest"]


def dump_scenario(scenario):
    """As a run folder stores it."""
    return dump_yaml(scenario_data(scenario))

"""The cost models against real servers: errors in percent, which no machine changes."""

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.scenario.cost_schema import Roofline
from testbed.scenario.deployment import Deployment
from testbed.tools.fit_roofline import STEP_TOKENS, WAVES, Servers, cost_section
from tests.support.measured_runs import SERVERS, errors_of_the_means


def simulated_tpot_ms(data, row):
    """A few rows name fewer GPUs than their model needs, and get a pool with room for all."""
    cost = cost_section(data, row)
    fits = Deployment.of(Roofline(**cost)).room_bytes > 0
    roomy = row.concurrency * ((row.prompt_len + row.output_len) // 16 + 1)
    lengths = {"prompt_len": row.prompt_len, "max_tokens": row.output_len}
    stream = {"concurrency": row.concurrency, "count": WAVES * row.concurrency, **lengths}
    scenario = {
        "model": {"kind": "lengths"},
        "pool": {"num_blocks": "auto" if fits else roomy, "prefix_cache": False},
        "scheduler": {"max_num_seqs": row.concurrency, "max_num_batched_tokens": STEP_TOKENS},
        "cost": cost,
        "workload": {"streams": [stream]},
    }
    return testbed.run(scenario, "cpu").summary["tpot_ms"]["mean"]


def test_the_roofline_on_closed_loops(record, data):
    rows = pd.read_csv(data / "servers.csv")
    simulated = np.array([simulated_tpot_ms(data, row) for row in rows.itertuples()])
    errors = 100 * (simulated / rows["tpot_ms"] - 1)
    for statistic, quantile in {"median": 0.5, "p90": 0.9, "worst": 1}.items():
        record("costs.servers", "roofline", errors.abs().quantile(quantile), "%", of=statistic)
    for gpus, own in errors.groupby(rows["tensor_parallel"]):
        record("costs.servers", "roofline", abs(own.median()), "%", of="bias", gpus=gpus)
    for model, own in errors.groupby(rows["config"]):
        record("costs.servers", "roofline", own.abs().median(), "%", of="median", model=model)
    groups = errors.groupby([rows[key] for key in ("config", "engine", "precision")])
    print(groups.agg(["size", "min", "median", "max"]).round())


def test_the_roofline_on_models_left_out_of_its_fit(record, data):
    pytest.importorskip("scipy")
    servers = Servers(data)
    errors = pd.Series(100 * np.abs(servers.errors_left_out()))
    record("costs.left_out", "roofline", errors.median(), "%", of="median")
    for model, own in errors.groupby(servers.rows["config"]):
        record("costs.left_out", "roofline", own.median(), "%", of="median", model=model)


@pytest.mark.parametrize("kind", ["tables", "roofline"])
@pytest.mark.parametrize("card", SERVERS)
def test_a_measured_run(record, data, card, kind):
    for latency, error in errors_of_the_means(data, card, kind).items():
        record("costs.measured_run", kind, abs(error), "%", card=card, of=latency)

"""The bundled scenarios, and real traces against published totals."""

import subprocess
import sys

import pytest

import testbed
from testbed.checks.alone import RunAlone
from testbed.models import load_model
from testbed.scenario.read import bundled_scenarios, read_scenario
from testbed.scenario.workload import Workload
from tests.support.runs import digests

AZURE = "traces/AzureLLMInferenceTrace_conv.csv"
SHORT = sorted(set(bundled_scenarios()) - {"storm", "beam-pressure", "chat", "guided"})


@pytest.mark.parametrize("name", [*SHORT, "beam-pressure"])
def test_a_bundled_scenario_shows_what_it_expects(name):
    assert read_scenario(name).expect and bundled_scenarios()[name].read_text().startswith("# ")
    assert testbed.run(name, "cpu").summary["unmet"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SHORT, "chat"])
def test_a_bundled_scenario_has_one_digest_on_every_back_end(name, gpu_backend):
    if read_scenario(name).model.kind == "synthetic":
        assert digests(testbed.run(name, gpu_backend)) == digests(testbed.run(name, "cpu"))


def test_the_storm_leaves_nothing_and_changes_no_token():
    run, scenario, model = (
        testbed.run("storm", "cpu"),
        read_scenario("storm"),
        load_model("synthetic"),
    )
    assert run.summary["unmet"] == []
    results, alone = (
        run.requests.set_index(["id", "sample"]),
        RunAlone(model, (None, []), testbed.Sampler("cpu")),
    )
    disturbed = set(run.requests.query("preemptions > 0")["id"])
    for number, request in enumerate(Workload(scenario).requests(model)):
        if number % 500 == 0 or request.id in disturbed:
            last = request.options.n - 1
            row = results.loc[request.id, last]
            most = None if row["outcome"] == "length" else len(row["tokens"])
            assert row["tokens"].tolist() == alone.sample(request, last, most).tokens


def test_tokens_survive_a_small_pool_and_no_cache():
    changes = {}, {"pool.num_blocks": 700}, {"pool.prefix_cache": False}, {"pool.hash_bits": 8}
    fewer = {"workload.streams.0.count": 250}
    roomy, small, uncached, weak = (testbed.run("chat", "cpu", fewer | c).summary for c in changes)
    assert small["preemptions"] and roomy["cached_tokens"] and not uncached["cached_tokens"]
    assert roomy["token_digest"] == small["token_digest"] == uncached["token_digest"]
    assert weak["digest"] == roomy["digest"]


def test_the_digests_do_not_depend_on_the_process():
    code = "import testbed; print(testbed.run('handoff', 'cpu').summary['digest'])"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.strip() == testbed.run("handoff", "cpu").summary["digest"]


def test_the_azure_hour(data):
    summary = testbed.run("chat", "cpu", trace=data / AZURE).summary
    assert summary["outcomes"]["length"] == summary["requests"] == 19_366
    assert (summary["prompt_tokens"], summary["output_tokens"]) == (22_361_870, 4_088_665)
    assert (summary["leaked_blocks"], summary["open_requests"]) == (0, 0)


@pytest.mark.parametrize(("num_blocks", "hits"), [(250_000, 54_063_104), (10_000, 31_353_856)])
def test_mooncake_hits_as_in_vllm(data, num_blocks, hits):
    scenario = {
        "model": {"kind": "lengths"},
        "pool": {"num_blocks": num_blocks, "block_size": 512},
        "scheduler": {"max_num_seqs": 1},
        "workload": {"trace": data / "traces/mooncake_conversation.jsonl"},
    }
    assert testbed.run(scenario, "cpu").summary["cached_tokens"] == hits

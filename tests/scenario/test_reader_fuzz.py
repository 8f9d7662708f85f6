"""Whatever a reader gets, it returns a result or raises `InputError`, which is exit status 2."""

import itertools
import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.core.errors import InputError
from testbed.results.measured import read_measured
from testbed.scenario.cost_schema import Roofline, SamplerCost
from testbed.scenario.deployment import Deployment
from testbed.scenario.read import read_scenario
from testbed.scenario.reference import json_schema
from testbed.scenario.workload import Workload
from testbed.scenario.workload_schema import Trace
from testbed.sim.cost.measured import read_sampler_times
from testbed.traces.formats import read_trace
from tests.support.runs import dump_scenario

fuzz = settings(max_examples=int(os.environ.get("TESTBED_FUZZ_EXAMPLES", 100)), deadline=None)

SCENARIO = """\
seed: 7
model: {kind: synthetic, vocab_size: 256}
pool: {memory_gib: 1.5}
cost: {kind: roofline, gpu: h100}
sampling: &s {top_k: 50, logit_bias: {3: 1.5}}
workload:
  streams:
    - {rate: 20, count: 5, prompt_len: {kind: lognormal, mean: 9, std: 2}, prefix: {length: 4}}
    - {rate: 2, duration_ms: 900, prompt_len: {min: 1, max: 3}, mix: [{weight: 2, sampling: *s}]}
  requests:
    - {id: a, at_ms: 5, prompt: [5, 9, 2], n: 2, beam_width: 4}
events: [{at_ms: 35, abort: a}]
expect: {summary: {requests: {min: 1}}}
"""
TRACES = [
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.97,48,10\n"
    "16/11/2023 18:17:04,3,8\n",
    "arrived_at;num_prefill_tokens;num_decode_tokens\n0,5;48;10\n1,25;3;8\n",
    '{"timestamp": 1, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n' * 2,
]
AWKWARD = [
    *"\0\t\r\n\"'#&*!|>%-:,;.[]{}~\xa0\u0661\u2028\ufeff\xb2",
    *("", "<<", "*s", "&s", "!!int", "!!set", "---", "0x", "0o9", "1e999", "1e-999", "9" * 5000),
    *("-1", "0", ".inf", "NaN", "null", "true", '"\\ud800"', '"\\U99999999"', "%YAML 3.0\n---\n"),
    *("0000", "99", "+25:00", " Z", " PST", "Jan", "[[]]", "{}", "1e18", "ms", "~nobody/x"),
]
pieces = st.sampled_from(AWKWARD) | st.text(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | pieces,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(pieces, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, *texts):
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(pieces) + text[at + draw(st.integers(0, 4)) :]
    return text.encode()


def keys_below(schema, node, prefix=""):
    """The dotted path of every key in the schema."""
    node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    for option in node.get("anyOf", ()):
        yield from keys_below(schema, option, prefix)
    if "items" in node:
        yield from keys_below(schema, node["items"], f"{prefix}0.")
    for key, inner in node.get("properties", {}).items():
        yield prefix + key
        yield from keys_below(schema, inner, f"{prefix}{key}.")


KEYS = sorted(set(keys_below(json_schema(), json_schema())))


class Model:
    vocab_size = 256

    def encode(self, text):
        return [len(text) % 256]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "input.json"


def use_scenario(path, overrides=None):
    try:
        scenario = read_scenario(path, overrides)
        requests = list(itertools.islice(Workload(scenario).requests(Model()), 20))
    except InputError:
        return
    times = [request.arrival_ns for request in requests]
    assert times == sorted(times)
    assert all(request.prompt_len > 0 and request.max_tokens > 0 for request in requests)
    path.write_text(dump_scenario(scenario))
    assert dump_scenario(read_scenario(path)) == dump_scenario(scenario)


@fuzz
@given(damaged(SCENARIO) | st.binary())
def test_any_scenario_file(path, content):
    path.write_bytes(content)
    use_scenario(path)


@fuzz
@given(st.sampled_from(KEYS), values)
def test_any_value_for_any_key(path, key, value):
    path.write_text(SCENARIO)
    use_scenario(path, {key: value})


@fuzz
@given(damaged(*TRACES) | st.binary().map(lambda tail: b"PAR1" + tail) | st.binary())
def test_any_trace(path, content):
    path.write_bytes(content)
    with suppress(InputError):
        trace = read_trace(Trace(path=path))
        counted = ("replayed", "skipped_no_output", "skipped_no_prompt", "beyond_limit")
        assert sum(trace.report[key] for key in counted) == trace.report["rows"]
        assert trace.arrival_ns.tolist() == sorted(trace.arrival_ns.tolist())


@fuzz
@given(
    damaged(
        "rows,us,queued_ts,first_token_ts,last_token_ts,output_toks\n1,8.5,1,2,3,9\n64,13,2,3,4,5\n",
        json.dumps({"hidden_size": 8, "n_head": 2, "n_layer": 1, "vocab_size": 9}),
    )
)
def test_any_file_of_measurements_or_model_sizes(path, content):
    path.write_bytes(content)
    with suppress(InputError):
        assert min(read_sampler_times(SamplerCost(path=str(path))).times_ns) >= 0
    with suppress(InputError):
        assert min(read_measured(path)["e2e_ms"]) >= 0
    with suppress(InputError):
        assert Deployment.of(Roofline(model=str(path))).model.parameters > 0

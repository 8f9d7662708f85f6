"""Reading scenarios: spellings, errors, overrides and limits."""

import gzip
import pickle
from pathlib import Path

import pytest

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.read import bundled_scenarios, read_scenario
from tests.support.runs import dump_scenario

CLEAN = """\
seed: 7
pool:
  num_blocks: 10000
sampling:
  temperature: 0.8
  min_p: 0.001
workload:
  requests:
    - {id: a, prompt_len: 48, max_tokens: 4}
    - {id: b, prompt_len: 48, max_tokens: 4}
"""
ONE = "workload: {requests: [{id: a, prompt_len: 4}]}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, overrides=None, **options):
        path = tmp_path / "s.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_scenario(path, overrides, **options)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        ("# caf\xe9\n" + CLEAN).encode("cp1252"),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\xa0\xa0"),
        "---\n" + CLEAN + "...\n",
        CLEAN.replace("10000", "10_000"),
        CLEAN.replace("10000", "1e4"),
        CLEAN.replace("10000", "10 000"),
        CLEAN.replace("10000", "'10000'"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.8", "0,8"),
        CLEAN + "events:\nversion: '2'\n",
        CLEAN.replace("{id: a,", "&a {id: a,").replace(
            "b, prompt_len: 48, max_tokens: 4", "b, <<: *a"
        ),
        "common: &c {prompt_len: 48}\n" + CLEAN.replace("prompt_len: 48", "<<: *c"),
        "x-note: anything\n" + CLEAN,
    ],
    ids=lambda _: "",
)
def test_a_scenario_as_people_save_it_is_the_clean_one(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("num_blocks", "num_block"), r"s.yaml:3: pool.num_block: .*'num_blocks'"),
        (CLEAN.replace("sampling:", "samplng: &s"), r"s.yaml:4: .*'sampling'"),
        (CLEAN.replace("id: b,", "id: b, top_k: 2,"), r":10: .*1.top_k: .*under `sampling`"),
        (CLEAN.replace("0.8", "-1"), r":5: sampling.temperature: should be greater"),
        (CLEAN.replace("0.8", ".nan"), r":5: sampling.temperature"),
        (CLEAN.replace("10000", "10,000"), r":3: .*fraction or thousands"),
        (CLEAN.replace("10000", "true"), r":3: .*should be a number"),
        (CLEAN.replace("10000", "1e12"), r":3: .*limit"),
        (CLEAN.replace("  num", "\tnum"), r":3: .*tab"),
        (CLEAN + "seed: 8\n", r":11: the key 'seed' is repeated; it is also on line 1"),
        (CLEAN + "cost: {kind: rooflin}", r":11: cost.kind: .*'roofline'"),
        (CLEAN + "cost: {step_ms: 3}", r":11: .*`kind: constant`"),
        (CLEAN + "cost: {kind: constant, stepms: 3}", r":11: cost.stepms: .*'step_ms'"),
        (CLEAN + "cost: {gpu: h1000}", r":11: cost.gpu: .*'h100'"),
        (CLEAN + "version: 3", r":11: version: should be 1"),
        (CLEAN + "description: !!python/name:os.getcwd", r":11: the tag"),
        (CLEAN.replace("prompt_len: 48", "prompt: [1, 256]", 1), r":9: .*256 is outside"),
        (CLEAN.replace("prompt_len: 48", "n: 2", 1), r":9: .*one of prompt and prompt_len"),
        ("workload: {streams: [{rate: 1, count: 1, prompt_len: {maxx: 3}}]}", r"maxx: .*'max'"),
        ("workload: {streams: [{rate: 1, count: 1e9, prompt_len: 3}]}", r"count: .*limit"),
        ("seed: 1", r":1: workload: is missing"),
        ("", "is empty"),
        ("[1]", "should be a mapping"),
        ("a: " + "[" * 5000, "nested deeper than the limit"),
        ("a: &a [*a]", "nested deeper than the limit"),
    ],
    ids=lambda _: "",
)
def test_an_error_names_the_line_and_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_alias_expansion_is_refused_without_expanding(read):
    lines = ["x-0: &a0 [1, 1]"] + [f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 20)]
    with pytest.raises(InputError, match="aliases expand past the limit"):
        read("\n".join(lines))


def test_a_file_over_the_limit_is_refused_even_when_gzipped(read, monkeypatch):
    monkeypatch.setattr(limits, "SCENARIO_BYTES", 2**20)
    for content in (b"#" * 2**21, gzip.compress(b"#" * 2**21)):
        with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
            read(content)


def test_ids_that_look_like_numbers_keep_their_spelling(read):
    ids = ["007", "1.10", "12", "no", "2024-01-01", "1_0"]
    scenario = read(
        "workload:\n requests:\n" + "".join(f"  - {{id: {x}, prompt_len: 1}}\n" for x in ids)
    )
    assert [request.id for request in scenario.workload.requests] == ids
    assert read(dump_scenario(scenario)) == scenario


def test_overrides_reach_any_key(read):
    scenario = read(
        CLEAN + "cost: {gpu: a100}",
        [
            "cost.step_ms=2",
            "cost.kind=constant",
            "workload.requests[1].sampling.top_k=3",
            "seed=1e2",
        ],
    )
    assert (scenario.cost.kind, scenario.cost.step_ms, scenario.seed) == ("constant", 2, 100)
    assert [request.sampling.top_k for request in scenario.workload.requests] == [0, 3]


def test_a_mapping_is_merged_and_the_callers_dict_is_left_alone():
    data = {"pool": {"block_size": 4}, "workload": {"requests": [{"prompt_len": 3}]}}
    scenario = read_scenario(data, {"pool": {"num_blocks": 9}})
    assert (scenario.pool.block_size, scenario.pool.num_blocks) == (4, 9)
    assert data["pool"] == {"block_size": 4}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pool.num_block=3", r"override pool.num_block: .*'num_blocks'"),
        ("pol.num_blocks=3", r"override pol: .*'pool'"),
        ("workload.requests.2.n=3", "index into a list of 2"),
        ("seed", "key=value"),
    ],
)
def test_a_bad_override_is_named(read, override, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, [override])


def test_paths_start_at_the_file_but_an_override_at_the_working_directory(read, tmp_path):
    text = "workload: {trace: {path: t.csv, limit: 5}}"
    assert read(text).workload.trace.path == str(tmp_path / "t.csv")
    trace = read(text, trace="u.csv").workload.trace
    assert (trace.path, trace.limit) == (str(Path.cwd() / "u.csv"), 5)
    assert read(CLEAN, trace="u.csv").workload.requests == []


def test_a_pool_in_gib_becomes_blocks(read):
    # Llama 3.1 8B keeps 128 KiB a token, and the 70B model 320 KiB.
    assert read(CLEAN, ["pool.memory_gib=2"]).pool.num_blocks == 1024
    assert read(ONE + "pool: {memory_gib: 5, model: llama-3.1-70b}").pool.num_blocks == 1024
    with pytest.raises(InputError, match=r"pool\.memory_gib: makes .* blocks"):
        read(ONE + "pool: {memory_gib: 1e9}")
    with pytest.raises(InputError, match="not both"):
        read(ONE + "pool: {memory_gib: 1, num_blocks: 5}")


@pytest.mark.parametrize(
    "key", ["sampler", "pool.plugin", "pool.eviction", "scheduler.policy", "replicas.router"]
)
def test_a_plugin_must_be_allowed(read, key):
    with pytest.raises(InputError, match=r"mine:Part.*--allow-plugins"):
        read(CLEAN, {key: "mine:Part"})
    allowed = read(CLEAN, {key: "mine:Part"}, allow_plugins=True)
    assert read(dump_scenario(allowed), allow_plugins=True).plugins() == ["mine:Part"]


@pytest.mark.parametrize("name", bundled_scenarios())
def test_a_bundled_scenario_survives_dumping_and_pickling(read, name):
    scenario = read_scenario(name)
    assert dump_scenario(read(dump_scenario(scenario))) == dump_scenario(scenario)
    assert pickle.loads(pickle.dumps(scenario)) == scenario


def test_an_unknown_name_gets_the_nearest_bundled_one():
    with pytest.raises(InputError, match="did you mean 'chat'"):
        read_scenario("caht")

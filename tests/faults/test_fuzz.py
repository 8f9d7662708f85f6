"""Campaigns, users' components, shrinking and the command."""

import json
import shlex
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from testbed import testing
from testbed.core.errors import InputError
from testbed.core.fuzzing import KnownFinding
from testbed.scenario.yaml_io import parse_yaml
from testbed.sim.clock import NEVER, Clock
from testbed.tools.fuzz import profiles, trial
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.campaign import Mode, campaign, try_seeds
from testbed.tools.fuzz.finding import Finding
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.shrink import shrink
from tests.support.loopback import loopback_cluster

COMPONENTS = "tests.faults.components"


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return cli


def plugged(key, name):
    return Base.read(None, {key: name if ":" in name else f"{COMPONENTS}:{name}"}, True)


def test_a_short_campaign_is_clean_and_reaches_nearly_every_state():
    report = try_seeds(range(300), Base())
    assert report.finding is None, report.finding.message + "\n" + report.finding.as_yaml()
    assert report.seeds == 300
    assert len(report.never_reached()) <= 4


def test_two_back_ends_agree(gpu_backend):
    if not gpu_backend.real and gpu_backend != "cupy":
        pytest.skip("too slow in Numba's simulator")
    report = try_seeds(range(40 if gpu_backend.real else 3), Base(), ("cpu", str(gpu_backend)))
    assert report.finding is None, report.finding.message + "\n" + report.finding.as_yaml()


def test_back_ends_that_differ_give_a_scenario_that_expects_the_first_digest(monkeypatch):
    from testbed import simulate

    sound = simulate.simulate

    def reseeded(scenario, backend, **options):
        changes = {"seed": scenario.seed + 1} if backend == "other" else {}
        return sound(scenario.model_copy(update=changes), "cpu", **options)

    monkeypatch.setattr(simulate, "simulate", reseeded)
    finding = try_seeds(range(20), Base(), ("cpu", "other")).finding
    scenario = trial.Draft(finding.scenario).validate(False)
    assert finding.invariant == "backends_agree"
    assert not reseeded(scenario, "cpu").summary["unmet"]
    assert reseeded(scenario, "other").summary["unmet"]


def test_a_span_that_runs_past_an_event_is_found(monkeypatch):
    monkeypatch.setattr(Clock, "horizon", lambda self: NEVER)
    assert try_seeds(range(200), Base()).finding.invariant == "spans_equal_single_steps"


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("pool.eviction", "OldestFirst"),
        ("pool.plugin", "testbed.pool:PlainPool"),
        ("sampler", "own_generator"),
        ("sampler", "testbed:sample"),
    ],
)
def test_a_sound_component_passes(key, name):
    report = try_seeds(range(40), plugged(key, name))
    assert report.finding is None, report.finding.message + "\n" + report.finding.as_yaml()


@pytest.mark.parametrize(
    ("key", "name", "invariant"),
    [
        ("pool.eviction", "NeverForgets", "victim_is_evictable"),
        ("pool.plugin", "IgnoresSalt", "salts_never_share"),
        ("pool.plugin", "ExtendsRowByRow", "refusal_changes_nothing"),
        ("sampler", "keeps_one_more", "bans_and_filters_hold"),
        ("scheduler.policy", "Raises", "no_crash"),
    ],
)
def test_a_broken_component_gives_a_small_scenario_that_names_it(key, name, invariant):
    finding = try_seeds(range(300), plugged(key, name)).finding
    assert finding.invariant == invariant
    assert f"{COMPONENTS}:{name}" in finding.as_yaml()
    assert len(finding.as_yaml().splitlines()) <= 10


def test_a_component_that_never_returns_is_stopped(monkeypatch):
    monkeypatch.setattr(trial, "PATIENCE_S", 0.3)
    scenario = generate(0, plugged("scheduler.policy", "Loops"))
    assert "still runs after 0.3 s" in trial.try_scenario(scenario, ("cpu",)).message


def test_a_component_that_kills_its_worker_is_traced_to_a_seed(monkeypatch):
    from testbed.tools.executor import processes

    monkeypatch.setattr(processes, "_ATTEMPTS", 1)
    base = plugged("scheduler.policy", "Dies")
    finding = campaign(range(10), base, workers=1).finding
    assert (finding.invariant, finding.scenario) == ("no_crash", generate(finding.seed, base))
    assert 3 in [each["max_tokens"] for each in finding.scenario["workload"]["requests"]]


def test_a_base_keeps_its_settings_but_not_its_traffic_or_pool_size():
    base = Base.read("chat", ["scheduler.policy=sjf"], False)
    for seed in range(20):
        scenario = generate(seed, base)
        assert scenario["sampling"] == {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
        assert (scenario["pool"]["block_size"], scenario["scheduler"]["policy"]) == (16, "sjf")
        assert scenario["pool"]["num_blocks"] < 1000
        assert all(each["count"] < 3 for each in scenario["workload"].get("streams", ()))
    assert try_seeds(range(10), base).finding is None
    assert generate(0, Base.read("chat", ["pool.num_blocks=7"], False))["pool"]["num_blocks"] == 7


def test_the_command_holds_nothing_fixed_unasked():
    assert Base.read(None, None, False) == Base.read(None, None, False, "builtin") == Base()


def test_a_base_that_names_tokens_keeps_its_vocabulary():
    base = Base.read({"sampling": {"logit_bias": {200: 5}}}, None, False)
    assert {generate(seed, base)["model"]["vocab_size"] for seed in range(20)} == {256}


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ({"pool": {"eviction": "a:B"}}, None, "--allow-plugins"),
        ({"pool": {"evicton": "lfu"}}, None, "did you mean 'eviction'"),
        (None, ["checks=cheap"], "checks cannot be set"),
        (None, ["model={kind: hf, name: gpt2}"], "hf model"),
    ],
)
def test_a_bad_base_is_refused(source, overrides, message):
    with pytest.raises(InputError, match=message):
        Base.read(source, overrides, False)


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(data):
        try:
            scenario = trial.Draft(data).validate(False)
        except InputError:
            return False
        return scenario.seed >= 5 and any(each.n > 2 for each in scenario.workload.requests)

    large = next(filter(fails, (generate(seed, Base()) for seed in range(100))))
    untouched = json.dumps(large)
    small = shrink(large, fails)
    (request,) = small.pop("workload")["requests"]
    assert small == {"seed": 5, "checks": "full"}
    assert request == {"id": request["id"], "prompt_len": 1, "max_tokens": 1, "n": 3}
    assert json.dumps(large) == untouched


def test_a_saved_scenario_reads_back_as_it_was_generated():
    for seed in range(60):
        data = generate(seed, Base())
        read = parse_yaml(Finding(seed, "x", "", data).as_yaml(), "finding").data
        assert trial.Draft(read).validate(False) == trial.Draft(data).validate(False)


def test_the_command_saves_a_scenario_that_run_fails_on_in_the_same_way(cli):
    status, out, _ = cli("fuzz", "--fault", "beam_prune_leak", "--out", "found", "--workers", "2")
    (saved,) = Path("found").iterdir()
    assert status == 1
    assert saved.read_text() in out
    status, _, error = cli(*shlex.split(out.partition("Replay it: testbed ")[2]))
    assert status == 1
    assert error.startswith("invariant refcounts broke")
    assert error in out


def test_a_cluster_and_one_process_give_the_same_report(cli):
    with loopback_cluster(threads=2) as address:
        where = ["--scheduler", address]
        status, out, _ = cli("fuzz", "--seeds", "25", "--first-seed", "100", "--json", *where)
    summary, local = json.loads(out), try_seeds(range(100, 125), Base())
    assert (status, summary["seeds"], summary["failure"]) == (0, 25, None)
    assert summary["counters"] == local.reached
    assert summary["never_reached"] == local.never_reached()


@pytest.mark.parametrize(
    "arguments", [["--fault", "nope"], ["--seeds", "0"], ["--compare", "tpu"], ["missing.yaml"]]
)
def test_bad_input_exits_2(cli, arguments):
    status, out, error = cli("fuzz", *arguments)
    assert (status, out) == (2, "")
    assert "Traceback" not in error


def test_a_failure_that_cannot_be_saved_is_printed_all_the_same(cli, monkeypatch):
    def full_disk(path, content):
        raise InputError(f"{path}: cannot be written: No space left on device")

    monkeypatch.setattr("testbed.tools.fuzz.finding.write_file", full_disk)
    status, out, error = cli("fuzz", "--fault", "cow_skipped", "--out", "found", "--workers", "1")
    assert status == 1
    assert "invariant tail_is_private broke" in out and "faults: [cow_skipped]" in out
    assert "No space left" in error


def test_saving_replaces_no_file_with_other_contents(tmp_path):
    finding = Finding(3, "refcounts", "", generate(3, Base()))
    first = finding.save(tmp_path)
    assert finding.save(tmp_path) == first
    first.write_text("my notes")
    second = finding.save(tmp_path)
    assert (first.read_text(), second.read_text()) == ("my notes", finding.as_yaml())


def seeds_with_samples():
    """A few seeds that ask for several samples, and a few that do not."""

    def has_samples(seed):
        requests = generate(seed, Base())["workload"]["requests"]
        return any("n" in each and "beam_width" not in each for each in requests)

    return sorted({*range(6), *islice(filter(has_samples, range(500)), 6)})


@pytest.fixture
def listed(monkeypatch):
    """Our engine with two faults, one of which is on its list of known findings."""
    known = KnownFinding("one-seed", ["1"], ["streams_are_independent"], lambda error, data: True)
    profile = replace(profiles.BUILTIN, version="1", known=[known])
    monkeypatch.setattr(profiles, "BUILTIN", profile)
    monkeypatch.setattr("testbed.tools.fuzz.campaign._SHRINK_S", 0.5)
    profiles.profile_of.cache_clear()
    yield Base().with_faults(["sibling_same_stream"])
    profiles.profile_of.cache_clear()


def test_a_known_finding_is_counted_and_fails_only_a_strict_campaign(listed):
    seeds = seeds_with_samples()
    report = try_seeds(seeds, listed)
    assert (report.seeds, report.finding, list(report.findings)) == (len(seeds), None, ["one-seed"])
    assert report.failed["one-seed"] > 1
    strict = try_seeds(seeds, listed, mode=Mode(strict=True))
    assert strict.finding.known == "one-seed"
    assert strict.finding.seed == seeds[strict.seeds - 1]


def test_a_known_finding_hides_no_other_and_each_kind_is_kept_once(listed):
    both, seeds = listed.with_faults(["stale_cleanup"]), seeds_with_samples()
    other = "events_touch_only_their_request"
    assert try_seeds(seeds, both).finding.invariant == other
    report = try_seeds(seeds, both, mode=Mode(keep_going=True))
    assert (report.seeds, set(report.findings)) == (len(seeds), {"one-seed", other})


def test_a_finding_of_another_version_is_new(listed, monkeypatch):
    monkeypatch.setattr(profiles, "BUILTIN", replace(profiles.BUILTIN, version="2"))
    profiles.profile_of.cache_clear()
    assert try_seeds(seeds_with_samples(), listed).finding.invariant == "streams_are_independent"


def test_keep_going_lists_its_findings_as_json(cli):
    flags = ("--seeds", "20", "--keep-going", "--json", "--out", "found", "--workers", "1")
    status, out, _ = cli("fuzz", "--fault", "final_chunk_lost", *flags)
    summary = json.loads(out)
    (finding,) = summary["findings"]
    assert (status, summary["seeds"]) == (1, 20)
    assert (finding["invariant"], finding["known"]) == ("one_final_chunk", False)
    assert [finding["file"]] == [str(path) for path in Path("found").iterdir()]


def test_the_generator_leaves_out_what_an_engine_lacks(listed, monkeypatch):
    lacks = {"replicas", "request.n", "request.beam_width", "scheduler.policy=sjf", "event.abort"}
    monkeypatch.setattr(
        profiles, "BUILTIN", replace(profiles.BUILTIN, lacks=profiles.BUILTIN.lacks | lacks)
    )
    profiles.profile_of.cache_clear()
    text = json.dumps([generate(seed, Base()) for seed in range(100)])
    assert [word for word in ('"replicas"', '"n":', '"sjf"', '"abort"') if word in text] == []
    assert '"priority"' in text and '"disconnect"' in text


def test_the_pytest_helper_fails_with_the_story_and_the_scenario(tmp_path):
    assert any(testing.fuzz(seeds=10).values())
    with pytest.raises(AssertionError, match=r"(?s)tail_is_private broke.*checks: full"):
        testing.fuzz({"faults": ["cow_skipped"]}, out=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1

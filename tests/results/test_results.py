"""Summaries, digests, run folders and diffs."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.core.records import SequenceRecord
from testbed.results import atomic, folder, recorder
from testbed.results.diff import differences
from testbed.results.digests import Digests

STORED = Path(__file__).parent / "stored_run"


def scenario(*requests, **sections):
    requests = requests or [
        {"id": "a", "prompt_len": 20, "max_tokens": 5},
        {"id": "b", "prompt_len": 9, "n": 2},
    ]
    return {
        "cost": {"kind": "constant", "step_ms": 10},
        "workload": {"requests": list(requests)},
    } | sections


def run(*requests, out=None, **sections):
    return testbed.run(scenario(*requests, **sections), "cpu", out=out)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_the_summary_of_a_run_worked_by_hand():
    summary = run(
        {"id": "a", "prompt_len": 4, "max_tokens": 3},
        {"id": "b", "prompt_len": 4, "max_tokens": 1},  # waits for a's three steps
        {"id": "c", "prompt_len": 999},
        pool={"num_blocks": 4},
        scheduler={"max_num_seqs": 1},
        goodput={"ttft_ms": 10, "tpot_ms": 10},
    ).summary
    assert summary["ttft_ms"] == pytest.approx({"mean": 25, "p50": 25, "p90": 37, "p99": 39.7})
    assert (summary["tpot_ms"]["mean"], summary["e2e_ms"]["mean"]) == (10, 35)
    assert (summary["requests"], summary["output_tokens"], summary["simulated_s"]) == (3, 4, 0.04)
    assert [summary["goodput"][key] for key in ("met", "missed", "per_s")] == [1, 2, 25]
    assert "1 of 3 sequences ended as rejected" in summary["notes"][0]


def test_samples_count_their_prompt_once():
    summary = run().summary
    assert [summary[key] for key in ("requests", "sequences", "prompt_tokens")] == [2, 3, 29]


def test_the_client_sees_the_gaps_between_chunks(tmp_path):
    saved = run(
        {"prompt_len": 4, "max_tokens": 7},
        streaming={"interval": 3, "save_chunks": True},
        out=tmp_path / "r",
    )
    assert saved.summary["itl_ms"]["p50"] == 30
    assert (
        np.concatenate(saved.chunks.tokens.tolist()).tolist() == saved.requests.tokens[0].tolist()
    )


def test_a_run_without_a_step_still_has_tables_and_valid_json(tmp_path):
    saved = run({"prompt_len": 99}, pool={"num_blocks": 1}, out=tmp_path / "r")
    assert (len(saved.steps), saved.requests.outcome.tolist()) == (0, ["rejected"])
    assert saved.requests.first_token_ms.isna().all()
    assert "NaN" not in (tmp_path / "r/summary.json").read_text()
    assert differences(saved, run({"prompt_len": 9}))


def test_the_token_digest_ignores_the_order_of_ending_and_nothing_else():
    def digest(*sequences):
        digests = Digests()
        for name, submission, sample, tokens in sequences:
            times = (0,) * 7
            record = SequenceRecord(name, submission, sample, "", "", *times, np.int32(tokens))
            digests.add_sequences([record])
        return digests.token_digest()

    a, b = ("a", 0, 0, [1, 2]), ("b", 0, 0, [3])
    others = [("c", 0, 0, [3]), ("b", 1, 0, [3]), ("b", 0, 1, [3]), ("b", 0, 0, [3, 0])]
    assert digest(a, b) == digest(b, a) != digest(("a", 0, 0, [3]), ("b", 0, 0, [1, 2]))
    assert len({digest(a, other) for other in (b, *others)}) == 5


def test_a_folder_holds_what_memory_does_whatever_the_batches(tmp_path, monkeypatch):
    in_memory = run(sampling={"logprobs": "raw", "top_logprobs": 2})
    monkeypatch.setattr(recorder, "_BATCH_ROWS", 1)
    monkeypatch.setattr(folder, "_ROW_GROUP_BYTES", 1)
    run(sampling={"logprobs": "raw", "top_logprobs": 2}, out=tmp_path / "new/r")
    loaded = testbed.load(tmp_path / "new/r")
    assert loaded.summary | {"wall_s": 0} == in_memory.summary | {"wall_s": 0}
    assert loaded.requests.to_json() == in_memory.requests.to_json()
    pd.testing.assert_frame_equal(loaded.steps, in_memory.steps)
    assert testbed.run(loaded.scenario, "cpu").summary["digest"] == loaded.summary["digest"]


def test_a_folder_replays_a_data_frame_trace_even_into_itself(tmp_path):
    trace = pd.DataFrame({"arrived_at": [0, 0.5], "num_prefill_tokens": 9, "num_decode_tokens": 3})
    digest = testbed.run({"workload": {"trace": trace}}, "cpu", out=tmp_path / "r").summary[
        "digest"
    ]
    for _ in range(2):
        assert testbed.run(tmp_path / "r", "cpu", out=tmp_path / "r").summary["digest"] == digest


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
@pytest.mark.parametrize("where", ["pq.ParquetWriter.write_table", "dump_yaml", "sync"])
def test_a_failed_write_leaves_nothing_and_keeps_the_earlier_run(
    tmp_path, monkeypatch, where, failure
):
    def fail(*_):
        raise failure

    run(out=tmp_path / "r")
    before = contents(tmp_path / "r")
    monkeypatch.setattr(f"testbed.results.folder.{where}", fail)
    for name in ("r", "new"):
        with pytest.raises((KeyboardInterrupt, InputError)):
            run(seed=1, out=tmp_path / name)
    assert (os.listdir(tmp_path), contents(tmp_path / "r")) == (["r"], before)


@pytest.mark.parametrize("linux", [True, False])
def test_a_new_run_replaces_an_earlier_one_whole(tmp_path, monkeypatch, linux):
    if not linux:
        monkeypatch.setattr(atomic.ctypes, "CDLL", lambda _: None)
    earlier = run(out=tmp_path / "r", streaming={"save_chunks": True})
    later = run(out=tmp_path / "r", seed=1)
    assert testbed.load(tmp_path / "r").summary == later.summary
    assert (os.listdir(tmp_path), later.chunks) == (["r"], None)
    with pytest.raises(InputError, match="another run has replaced"):
        earlier.steps.head()


def test_a_folder_with_other_files_is_never_replaced(tmp_path):
    run(out=tmp_path / "r")
    (tmp_path / "r/notes.txt").write_text("mine")
    for out in (tmp_path / "r", tmp_path / "r/notes.txt", tmp_path):
        with pytest.raises(InputError, match=r"name a .*folder"):
            run(out=out)
    assert (tmp_path / "r/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", json.dumps({"format_version": 2}), "format version 2"),
        ("summary.json", json.dumps({"format_version": 1}), "has no digest"),
        ("summary.json", "[", "not a JSON object"),
        ("steps.parquet", "PAR1", "steps.parquet: cannot be read"),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, name, content, message):
    run(out=tmp_path / "r")
    (tmp_path / "r" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        testbed.load(tmp_path / "r").steps.head()


def test_diff_names_the_earliest_token_and_its_step():
    early, late = {"id": "early", "prompt_len": 4}, {"id": "late", "prompt_len": 4, "at_ms": 20}
    first = run(early, late)
    assert differences(first, run(early, late)) == []
    step, token, *_ = differences(
        first, run(early | {"max_tokens": 9}, late | {"sampling": {"allowed_tokens": [7]}})
    )
    assert step == "first different step: step 2, at 20.000 ms: the sampled tokens differ"
    assert token.endswith(f"'late', sample 0, token 0: {first.requests.tokens[1][0]} and 7")


def test_diff_tells_a_change_of_timing_from_a_change_of_tokens():
    step, token, *_ = differences(run(), run(cost={"kind": "constant", "step_ms": 11}))
    assert "step 0" in step
    assert "duration_ms is 10.0 and 11.0" in step
    assert token == "tokens: the same"


def test_unmet_expectations_are_listed():
    summary = {"requests": 2, "outcomes": {"length": {"min": 4}}, "ttft_ms.p50": {"max": 99}}
    requests = {"a": {"output_tokens": 5}, "b": [{"sample": 0}, {"outcome": "stop"}], "c": {}}
    assert run(expect={"summary": summary, "requests": requests}).summary["unmet"] == [
        "outcomes.length is 3, expected {'min': 4}",
        "request b, row 1: outcome is 'length', expected 'stop'",
        "request c has 0 rows, expected 1",
    ]
    with pytest.raises(InputError, match="did you mean 'preemptions'"):
        run(expect={"summary": {"preemption": 0}})
    with pytest.raises(InputError, match="min and max"):
        run(expect={"summary": {"requests": {"min": "few"}}})


def test_measured_requests_are_compared_in_their_own_unit():
    simulated = run()
    measured = simulated.requests.assign(finish_ms=lambda table: 2 * table.finish_ms)
    errors = simulated.compare(measured).set_index(["metric", "statistic"]).error_percent
    assert [errors["ttft_ms", "mean"], errors["e2e_ms", "p99"]] == pytest.approx([0, -50])


def test_a_stored_run_of_format_1_still_loads_and_replays(tmp_path):
    """This also pins the digests, across versions and machines.

    After a deliberate change of results: testbed run STORED --backend cpu --out STORED
    """
    stored = testbed.load(shutil.copytree(STORED, tmp_path / "moved"))
    again = testbed.run(stored.path / "scenario.yaml", "cpu")
    assert differences(stored, again) == []
    assert stored.requests[["admitted_ms", "session", "turn", "tenant"]].isna().all(axis=None)
    assert stored.summary.keys() <= again.summary.keys()
    for table in ("requests", "steps", "chunks"):
        assert set(getattr(stored, table)) <= set(getattr(again, table))

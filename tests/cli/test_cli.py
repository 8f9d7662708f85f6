"""The command line: its output, its exit statuses, and what a signal leaves behind."""

import functools
import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import testbed
from testbed.scenario.read import bundled_scenarios
from testbed.scenario.yaml_io import parse_yaml

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "testbed"]
RUN = ["run", "s.yaml", "--backend", "cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("s.yaml").write_text(
        "workload:\n  streams:\n    - {rate: 50, count: 20, prompt_len: 30}\n"
    )


def test_json_is_the_saved_summary_and_nothing_else(cli):
    status, out, _ = cli(*RUN, "--json", "--out", "r")
    assert (status, json.loads(out)) == (0, testbed.load("r").summary)
    assert sorted(os.listdir("r")) == [
        "requests.parquet",
        "scenario.yaml",
        "steps.parquet",
        "summary.json",
    ]


def test_diff_exits_0_1_or_2(cli):
    cli(*RUN, "--out", "a")
    cli("run", "a/scenario.yaml", "--backend", "cpu", "--out", "b")
    cli(*RUN, "--out", "c", "--set", "sampling.top_k=1")
    assert [cli("diff", "a", other)[0] for other in "bcd"] == [0, 1, 2]
    assert "sampling.top_k: 0 and 1" in cli("diff", "a", "c")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere.yaml"], "nowhere.yaml: no such file"),
        ([*RUN, "--set", "pool.block_sise=4"], "did you mean 'block_size'"),
        ([*RUN, "--trace", "nowhere.csv", "--out", "r"], "nowhere.csv: no such file"),
        ([*RUN, "--out", "s.yaml/r"], "cannot be written"),
        (["run", "s.yaml", "--backend", "tpu"], "tpu"),
        (["sweep", "s.yaml", "--vary", "pool.num_block=1,2", "--out", "r"], "'num_blocks'"),
        (["sweep", "s.yaml", "--seeds", "many"], "--seeds"),
        (["sweep", "s.yaml", "--search", "rate"], "a limit such as"),
        (["scenarios", "caht"], "'chat'"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, os.listdir()) == (2, "", ["s.yaml"])
    assert message in err


def test_an_unmet_expectation_exits_1(cli):
    status, _, err = cli(*RUN, "--set", "expect.summary.requests=21")
    assert (status, err) == (1, "expectation not met: requests is 20, expected 21\n")


def test_a_limit_that_no_rate_meets_gets_one_sentence(cli):
    search = ["--search", "rate", "--limit", "ttft_ms.p50=0.001", "--workers", "1"]
    status, out, err = cli("sweep", *RUN[1:], *search)
    assert (status, out.strip(), err.count("\n")) == (1, "", 1)
    assert "ttft_ms.p50" in err
    assert "{" not in err


def test_compare_exits_1_past_the_tolerance(cli):
    cli(*RUN, "--out", "a")
    cli(*RUN, "--out", "b", "--set", "cost.gpu=h200")
    statuses = [cli("compare", "a", f"{x}/requests.parquet", "--tolerance", "1")[0] for x in "ab"]
    assert statuses == [0, 1]


def test_an_id_cannot_drive_the_terminal(cli):
    request = '{id: "[red]\\e[2J\\nfake", prompt_len: 99}'
    status, out, _ = cli(
        *RUN, "--set", f"workload.requests=[{request}]", "--set", "pool.num_blocks=4"
    )
    assert status == 0
    assert "[red]\\x1b[2J\\nfake" in out


def test_the_reference_in_the_docs_is_the_generated_one(cli):
    page = (ROOT / "docs/scenario-reference.md").read_text()
    assert cli("schema", "--markdown")[1] == page, "testbed schema --markdown regenerates it"


def test_the_json_schema_takes_the_bundled_scenarios_and_no_misspelling(cli):
    import jsonschema

    validator = jsonschema.Draft202012Validator(json.loads(cli("schema")[1]))
    for name, path in bundled_scenarios().items():
        data = parse_yaml(path.read_text(), name).data
        validator.validate(data)
        assert not validator.is_valid(data | {"pool": {"num_block": 1}})


def test_on_a_terminal_a_run_shows_progress_and_imports_nothing_that_it_can_do_without():
    script = (
        "import sys, atexit; from testbed.cli import main;"
        "heavy = {'cupy', 'numba.cuda', 'torch', 'pandas', 'matplotlib'};"
        "atexit.register(lambda: print('imported', heavy & set(sys.modules) or None)); main()"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", script, *RUN, "--out", "r"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                screen += piece
    os.close(ours)
    assert b"20/20" in screen
    assert b"imported None" in screen


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_never_harms_the_earlier_run(cli, number):
    cli(*RUN, "--out", "r")
    before = testbed.load("r").summary
    endless = [*COMMAND, *RUN, "--out", "r", "--set", "workload.streams.0.count=1e7"]
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(endless, stderr=subprocess.PIPE, preexec_fn=listen) as process:
        while not list(Path().glob(".r.*")) and process.poll() is None:
            time.sleep(0.02)
        time.sleep(0.5)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode in (128 + number, -number)
    assert testbed.load("r").summary == before
    leftovers = list(Path().glob(".r.*"))
    assert len(leftovers) == (number == signal.SIGKILL)
    assert all(cli("diff", "r", str(leftover))[0] == 2 for leftover in leftovers)


SIGNALLING_POLICY = """
import signal, time

class Garbage:
    def __del__(self):
        signal.raise_signal({number})

class Policy:
    def key(self, request):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Garbage()
        time.sleep(10)
        raise AssertionError("the run went on")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finaliser_still_stops_the_run(number):
    Path("signalling.py").write_text(SIGNALLING_POLICY.format(number=int(number)))
    policy = ["--allow-plugins", "--set", "scheduler.policy=signalling:Policy"]
    done = subprocess.run([*COMMAND, *RUN, *policy], capture_output=True)
    assert done.returncode == 128 + number
    assert b"Traceback" not in done.stderr


def test_the_manuals_dotted_names_need_only_import_testbed():
    names = "testbed.pool.PlainPool, testbed.sampling.flashinfer, testbed.checks.sampler"
    script = f"import testbed; {names}; assert not hasattr(testbed, 'x')"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

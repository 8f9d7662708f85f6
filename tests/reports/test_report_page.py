"""`testbed report`, the Jupyter summary and the Perfetto trace."""

import base64
import csv
import gzip
import json
from collections import defaultdict
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import testbed
from testbed.cli import main
from testbed.results.display import printable


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.text, self.pictures, self.addresses = set(), [], "", [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].partition(",")[2], validate=True)
            self.pictures.append(" ".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.text += data
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)


@pytest.fixture
def cli(cli):
    def call(*arguments):
        status, out, err = cli(*map(str, arguments))
        return status, out + err

    return call


@pytest.fixture(scope="module")
def page(crowded, hostile, swept, folder):
    out = folder / "new" / "page.html"
    with pytest.raises(SystemExit, match="0"):
        main(["report", *map(str, (crowded.path, hostile.path, folder / "sweep", "--out", out))])
    return Page(out.read_text("utf-8"))


def test_the_page_needs_no_other_file(page):
    assert len(page.pictures) == 3 + 2 * 5 + 1
    assert all(address.startswith(("data:image/", "#")) for address in page.addresses)


def test_the_page_names_the_deployment_and_gives_the_differences(page, crowded, hostile):
    assert ["replicas", "2", "1"] in page.rows[:8]
    assert page.rows.count(["GPUs", "1 x h100 in each replica"]) == 3  # each run, and the sweep
    fewer = crowded.summary["preemptions"] - hostile.summary["preemptions"]
    assert ["Preemptions", str(crowded.summary["preemptions"]), f"-{fewer} (-100.0%)"] in page.rows


def test_the_page_has_what_differs_and_what_failed(page, crowded):
    assert ["pool.num_blocks", "40", "20"] in page.rows
    assert not any(row[:1] == ["pool.block_size"] for row in page.rows)
    assert ["digest", crowded.summary["digest"]] in page.rows
    assert ["timeout", "after 1500 ms", str(crowded.summary["outcomes"]["timeout"])] in [
        row[:3] for row in page.rows
    ]
    assert "8 runs finished and 4 failed" in page.text
    assert "should be greater than or equal to 1" in page.text


def test_text_from_users_stays_text_in_the_page(page, hostile):
    assert not page.tags & {"script", "b", "i"}
    assert page.text.replace("\n", "").isprintable()
    for name in hostile.requests.query("outcome == 'length'")["id"]:
        assert printable(name) in page.text
    assert "</p><script>alert(3)</script>" in page.text
    assert any("$\\frac{$" in picture for picture in page.pictures)
    assert "_$<b>\\x1b[2J$: 3 of 6 sequences completed" in page.pictures[1]


def test_text_from_users_stays_text_in_jupyter():
    request = {"id": "<script>$x$\x1b", "prompt_len": 99, "max_tokens": 1}
    run = testbed.run({"pool": {"num_blocks": 1}, "workload": {"requests": [request]}}, "cpu")
    shown = Page(run._repr_html_())
    assert "script" not in shown.tags
    assert "<script>$x$\\x1b" in shown.text
    assert ["sequences by outcome", "1 rejected"] in shown.rows


def test_text_from_users_stays_text_in_the_terminal(cli, hostile, crowded):
    for command in (
        ["run", hostile.path / "scenario.yaml", "--set", "pool.num_blocks=1", "--backend", "cpu"],
        ["run", "chat", "--set", "\x1b[2J=1"],
        ["diff", hostile.path, crowded.path],
        ["report", hostile.path, "--perfetto", hostile.path.with_suffix(".json")],
        ["report", hostile.path / "\x1b[2J", "--out", "unused.html"],
    ):
        _, printed = cli(*command)
        assert printed.replace("\n", "").isprintable(), command
        assert command[0] == "diff" or "\\x1b" in printed or "onerror" in printed, command


@pytest.mark.parametrize("name", ["sweep.csv", "runs.csv"])
def test_text_from_users_is_no_formula_in_csv(swept, folder, name):
    with open(folder / "sweep" / name, newline="") as file:
        assert {row["description"] for row in csv.DictReader(file)} == {"'=1+1", "<i>$x^$"}


def test_a_run_without_a_step_has_a_page_and_a_trace(tmp_path):
    request = {"id": "long", "prompt_len": 99, "max_tokens": 1}
    run = testbed.run({"pool": {"num_blocks": 1}, "workload": {"requests": [request]}}, "cpu")
    shown = Page(testbed.report(run, tmp_path / "page.html").read_text("utf-8"))
    assert "0 of 1 sequences completed" in shown.pictures[0]
    assert "no step ran" in shown.pictures[3]
    assert [event["name"] for event in slices(trace(run, tmp_path))] == ["long"]


def test_bad_input_is_named_and_harms_nothing(cli, crowded, tmp_path):
    summary = (crowded.path / "summary.json").read_bytes()
    (tmp_path / "killed/points").mkdir(parents=True)
    out, json_out = ["--out", tmp_path / "page.html"], ["--perfetto", tmp_path / "trace.json"]
    cases = {
        "no such run folder": [tmp_path / "nowhere", *out],
        "not a run folder": [tmp_path, *out],
        "has not finished": [tmp_path / "killed", *out],
        "say what to write": [crowded.path],
        "is a folder": [crowded.path, "--out", tmp_path],
        "is no perfetto trace that testbed made": [
            crowded.path,
            "--perfetto",
            crowded.path / "summary.json",
        ],
        "exports one run": [crowded.path, crowded.path, *json_out],
        "two rising times": [crowded.path, *json_out, "--between-ms", "5,1"],
        "numbers between commas": [crowded.path, *json_out, "--between-ms", "soon"],
    }
    for cause, arguments in cases.items():
        status, printed = cli("report", *arguments)
        assert status == 2
        assert cause in printed
    assert [path.name for path in tmp_path.iterdir()] == ["killed"]
    assert (crowded.path / "summary.json").read_bytes() == summary


def trace(run, folder, **options):
    path = testbed.to_perfetto(run, folder / "trace.json", **options)
    return json.loads(path.read_bytes())["traceEvents"]


def slices(events):
    return [event for event in events if event["ph"] == "X"]


def test_the_trace_has_every_step_and_sequence_and_they_nest(crowded, tmp_path):
    events = slices(trace(crowded, tmp_path))
    facts = [event.get("args", {}) for event in events]
    assert sum("batch_tokens" in each for each in facts) == crowded.summary["steps"]
    assert sum(each.get("output_tokens", 0) for each in facts) == crowded.summary["output_tokens"]
    open_until = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        stack, end = open_until[event["pid"], event["tid"]], event["ts"] + event["dur"]
        while stack and stack[-1] <= event["ts"]:
            stack.pop()
        assert not stack or end <= stack[-1], event
        assert len(stack) == (0 if "args" in event else 1), event
        stack.append(end)


def test_the_trace_counts_in_microseconds(two_bursts, tmp_path):
    events = trace(two_bursts, tmp_path)
    running = [(x["ts"], x["args"]["sequences"]) for x in events if x["name"] == "running"]
    assert running == [(0, 2), (100_000, 0), (900_000, 1), (1_000_000, 0)]
    late = slices(trace(two_bursts, tmp_path, between_ms=(500, 905)))
    assert [(event["name"], event["ts"], event["dur"]) for event in late] == [
        ("with prefill", 900_000, 10_000),
        ("c", 900_000, 100_000),
        ("until first token", 900_000, 10_000),
        ("output", 910_000, 90_000),
    ]


def test_a_trace_may_be_compressed(hostile, tmp_path):
    packed = testbed.to_perfetto(hostile.path, tmp_path / "trace.json.gz").read_bytes()
    events = json.loads(gzip.decompress(packed))["traceEvents"]
    assert events == trace(hostile, tmp_path)
    assert {x["args"]["id"] for x in events if "id" in x.get("args", {})} == {
        *hostile.requests["id"]
    }

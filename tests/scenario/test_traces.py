"""Reading traces: the formats, and each of them as people save it."""

import gzip
import io
import json

import pandas as pd
import pytest

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.workload_schema import Trace
from testbed.traces import tables
from testbed.traces.formats import read_trace

ROWS = [(0, 4808, 10), (52_000_000, 110, 1027), (1_500_000_100, 34, 7)]
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.9799600,4808,10
2023-11-17 00:00:00.0319600,110,1027
2023-11-17 00:00:01.4799601,34,7
"""
VIDUR = (
    "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4808,10\n0.052,110,1027\n1.5000001,34,7\n"
)
BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n" + "".join(
    f"{5 + ns / 1e9:.7f},GPT-4,{p},{o},{p + o},API log\n" for ns, p, o in ROWS
)


def json_lines(per_ns, block, **more):
    lines = [
        {"timestamp": ns / per_ns, "input_length": p, "output_length": o, **more}
        | {"hash_ids": list(range(-(-p // block)))}
        for ns, p, o in ROWS
    ]
    return "".join(json.dumps(line) + "\n" for line in lines)


MOONCAKE, BAILIAN = json_lines(1e6, 512), json_lines(1e9, 16, chat_id=1)


def azure_with_dates(first, second):
    return AZURE.replace("2023-11-16", first).replace("2023-11-17", second)


def rows_of(trace):
    columns = (trace.arrival_ns, trace.prompt_len, trace.output_len)
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(Trace(path=path, **keys))

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "azure": AZURE,
        "vidur": VIDUR,
        "burstgpt": BURST,
        "mooncake": MOONCAKE,
        "bailian": BAILIAN,
    }.items(),
    ids=lambda value: value[:8],
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: "Export of 3 May, final\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.upper().rstrip(),
    ],
)
def test_every_format_is_detected_however_it_was_saved(read, name, text, save):
    trace = read(save(text))
    assert (trace.report["format"], rows_of(trace)) == (name, ROWS)


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", "\t"),
        AZURE.replace("00,", "00+00:00,").replace("01,", "01+00:00,"),
        AZURE.replace(",", " , "),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        VIDUR.replace(",", ";").replace(".", ",").replace("4808", "4.808").replace("1027", "1 027"),
        VIDUR.replace("4808", '"4,808"').replace("0.052", "5.2e-2").replace("1027", "1_027"),
        VIDUR.replace("4808", "4808.0").replace("0.052", "52 ms").replace("\n", ",\n"),
        AZURE.replace("ContextTokens", " context tokens "),
        AZURE + AZURE.partition("\n")[0],
        AZURE.replace(" ", "T").replace("00,", "00Z,").replace("01,", "01Z,"),
        AZURE.replace("00,4808", "00+00:00,4808")
        .replace("00:00:00.0319600", "02:00:00.03196 UTC+2")
        .replace("01,", "01Z,"),
        azure_with_dates("16/11/2023", "17/11/2023"),
        azure_with_dates("11/16/23", "11/17/23"),
        azure_with_dates("16.11.2023", "17.11.2023"),
        azure_with_dates("2023/11/16", "2023/11/17"),
        azure_with_dates("16 Nov 2023", "17-Nov-2023").replace(
            "23:59:59.9799600", "11:59:59.97996 PM"
        ),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        + "".join(f"{1700000000 + ns // 10**9}.{ns % 10**9:09},{p},{o}\n" for ns, p, o in ROWS),
        json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=1),
        pd.DataFrame(map(json.loads, MOONCAKE.splitlines())).to_csv(),
    ],
    ids=lambda _: "",
)
def test_other_spellings_give_the_same_rows(read, text):
    assert rows_of(read(text)) == ROWS


def test_rows_are_sorted_before_the_limit_and_every_row_is_counted(read):
    header, *lines = BURST.splitlines()
    trace = read("\n".join([header, *lines[::-1], "7,GPT-4,9,0,9,x", "8,GPT-4,0,0,0,x"]), limit=2)
    assert rows_of(trace) == ROWS[:2]
    counts = ("rows", "replayed", "beyond_limit", "skipped_no_output", "skipped_no_prompt")
    assert [trace.report[key] for key in counts] == [5, 2, 1, 1, 1]
    assert (trace.report["out_of_order"], trace.report["without_hashes"]) == (2, 2)


@pytest.mark.parametrize(
    ("text", "message", "fix"),
    [
        (azure_with_dates("01/02/2024", "02/02/2024"), ":2: .*date_order", {"date_order": "dmy"}),
        (VIDUR.replace("4808", "4.808"), ":2: .*thousands", None),
        ("t,p,o" + VIDUR[VIDUR.index("\n") :], ":1: no column .*columns", None),
        (json_lines(1e6, 16), ":1: hash_ids.*`hash_block_size: 16`", {"hash_block_size": 16}),
        (VIDUR.replace("110", "n/a"), ":3: num_prefill_tokens: 'n/a' is not a number", None),
        (VIDUR.replace("110", "-110"), ":3: .*should be from 0", None),
        (VIDUR.replace("110", "1e30"), ":3: .*should be from 0", None),
        (VIDUR.replace("110", ""), ":3: num_prefill_tokens is empty", None),
        (VIDUR.replace("0.052", "0,052"), ":3: 4 cells, but the header has 3", None),
        (VIDUR.replace("0.052", "nan"), ":3: arrived_at", None),
        (VIDUR.replace("0.052", '"0.052'), ":3: a quote", None),
        (AZURE.replace("01,", "01Z,"), ":4: .*zone", None),
        (AZURE.replace("2023-11-17 00:00:01.4799601", "00:01.5"), ":4: TIMESTAMP", None),
        (MOONCAKE[:-9], ":3: not JSON", None),
        (gzip.compress(AZURE.encode())[:-9], "cannot be read", None),
        (b"PK\x03\x04", "spreadsheet", None),
        (b"PAR1", "cannot be read", None),
        (AZURE.partition("\n")[0], "no rows", None),
    ],
    ids=lambda _: "",
)
def test_a_bad_or_ambiguous_trace_names_the_line_and_the_cause(read, text, message, fix):
    with pytest.raises(InputError, match=message):
        read(text)
    assert fix is None or rows_of(read(text, **fix)) == ROWS


def test_a_comma_before_three_digits_needs_the_decimal_mark(read):
    text = "arrived_at;num_prefill_tokens;num_decode_tokens\n0;1;1\n1,500;1;1\n"
    with pytest.raises(InputError, match=r":3: .*set `decimal`"):
        read(text)
    assert [read(text, decimal=mark).arrival_ns[1] for mark in ",."] == [15 * 10**8, 15 * 10**11]


def test_unknown_columns_can_be_mapped(read):
    text = "t,p,o" + VIDUR[VIDUR.index("\n") :]
    columns = {"time": "t", "prompt_len": "p", "output_len": "o"}
    assert rows_of(read(text, columns=columns, time_unit="s")) == ROWS
    with pytest.raises(InputError, match="time_unit"):
        read(text, columns=columns)


def test_rows_of_one_time_keep_their_order_in_a_log_that_runs_either_way(read):
    header, lines = VIDUR.partition("\n")[0], ["0,3,1", "0,1,1", "0,2,1", "1,4,1"]
    for rows in (lines, lines[::-1], lines[3:] + lines[:2] + ["2,5,0", lines[2]]):
        assert read("\n".join([header, *rows])).prompt_len.tolist() == [3, 1, 2, 4]


def test_a_spreadsheets_date_numbers_need_their_unit(read):
    text = "TIMESTAMP,ContextTokens,GeneratedTokens\n45246.5,1,1\n45246.75,1,1\n"
    with pytest.raises(InputError, match=r":2: .*days"):
        read(text)
    assert read(text, time_unit="days").arrival_ns[1] == 6 * 3600 * 10**9


def test_speed_scales_the_times(read):
    assert read(VIDUR, speed=2).arrival_ns.tolist() == [ns // 2 for ns, *_ in ROWS]


def test_parquet_and_data_frames_give_the_same_rows(read):
    azure = pd.read_csv(io.StringIO(AZURE), parse_dates=["TIMESTAMP"])
    mooncake = pd.DataFrame(map(json.loads, MOONCAKE.splitlines()))
    elapsed = azure.assign(TIMESTAMP=azure.TIMESTAMP - azure.TIMESTAMP[0])
    for frame in (azure, azure.set_index("TIMESTAMP").tz_localize("Asia/Tokyo"), elapsed, mooncake):
        assert rows_of(read(frame.to_parquet())) == rows_of(read_trace(Trace(path=frame))) == ROWS
    assert read(mooncake.to_parquet()).hash_ids.tolist() == read(MOONCAKE).hash_ids.tolist()


def test_batches_do_not_show(read, monkeypatch):
    whole = read(MOONCAKE)
    monkeypatch.setattr(tables, "_BATCH_ROWS", 1)
    assert rows_of(read(azure_with_dates("12/11/2023", "13/11/2023"))) == ROWS
    assert read(MOONCAKE).hash_start.tolist() == whole.hash_start.tolist() == [0, 10, 11]


@pytest.mark.parametrize("limit", ["REQUESTS", "TRACE_BYTES", "TRACE_LINE_BYTES"])
def test_limits_are_named(read, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match="the limit of"):
        read(AZURE)


def test_the_public_traces_have_their_published_totals(data):
    def trace(name):
        return read_trace(Trace(path=data / "traces" / name))

    conv, mooncake = trace("AzureLLMInferenceTrace_conv.csv"), trace("mooncake_conversation.jsonl")
    totals = (len(conv.prompt_len), conv.prompt_len.sum(), conv.output_len.sum())
    assert totals == (19_366, 22_361_870, 4_088_665)
    assert (len(mooncake.prompt_len), mooncake.prompt_len.sum()) == (12_031, 144_793_823)
    azure, vidur = trace("AzureLLMInferenceTrace_code.csv"), trace("vidur_splitwise_code.csv")
    assert rows_of(azure) == rows_of(vidur)

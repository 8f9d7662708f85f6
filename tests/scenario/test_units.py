"""A unit, a null or a spelling that changes a number's meaning is understood or refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testbed.core.errors import InputError
from testbed.results.measured import read_measured
from testbed.scenario.read import read_scenario
from testbed.scenario.workload_schema import Trace
from testbed.traces.columns import NumberColumn
from testbed.traces.formats import read_trace
from testbed.traces.tables import Table, Wanted

LENGTHS = "input_length,output_length"


@pytest.fixture
def file(tmp_path):
    def write(*lines):
        (tmp_path / "file").write_text("\n".join(lines))
        return tmp_path / "file"

    return write


def seconds(file, header, *times, **keys):
    path = file(f"{header},{LENGTHS}", *(f"{time},1,1" for time in times))
    return (read_trace(Trace(path=path, **keys)).arrival_ns / 1e9).tolist()


@pytest.mark.parametrize(
    ("unit", "gap"),
    [("second", 2), ("in Secs.", 2), ("µsec", 2e-6), ("millisecond", 2e-3), ("min", 120)],
)
def test_a_unit_in_a_header_counts(file, unit, gap):
    assert seconds(file, f"timestamp ({unit})", 0, 2) == [0, gap]


def test_an_unknown_unit_is_refused_unless_the_times_or_a_key_settle_it(file):
    with pytest.raises(InputError, match=r"'ticks'.*time_unit"):
        seconds(file, "timestamp [ticks]", 0, 2)
    assert seconds(file, "timestamp [ticks]", 0, 2, time_unit="s") == [0, 2]
    assert seconds(file, "timestamp (UTC)", "2024-01-01 10:00", "2024-01-01 10:01") == [0, 60]


@pytest.mark.parametrize("unit", ["k", "thousand tokens", "chars", "x1000"])
def test_a_count_in_another_unit_is_refused(file, unit):
    path = file(f"timestamp,input_length ({unit}),output_length (tokens)", "0,2,1")
    with pytest.raises(InputError, match=f"input_length.*'{unit}'"):
        read_trace(Trace(path=path))


def test_other_tables_heed_units_too(file):
    header = "arrival (minute),first_token (second),finish_ms,output_tokens"
    assert list(read_measured(file(header, "1,62,63000,2"))["ttft_ms"]) == [2000]
    with pytest.raises(InputError, match="'ticks'"):
        read_measured(file(header.replace("second", "ticks"), "1,62,63000,2"))
    (batch,) = Table(file("time_us (ms),x", "1,1"), {"time": Wanted(["time_us"])})
    with pytest.raises(InputError, match="'ms'"):
        NumberColumn("time").decimals(batch)


@pytest.mark.parametrize(
    ("times", "elapsed"),
    [
        (["23:59:58", "00:00:02"], [0, 4]),
        (["00:00:02", "00:00:01", "23:59:58"], [0, 3, 4]),
        (["Dec 31 23:59:58", "Jan 1 00:00:02"], [0, 4]),
        (["01:00:00", "14:00:00"], [0, 13 * 3600]),
        (["23:59:58", "24:00:02"], [0, 4]),
        (["22:00:00", "03:00:00"], None),
        (["12:59:58", "01:00:02"], None),
    ],
)
def test_times_that_start_again(file, times, elapsed):
    if elapsed:
        assert seconds(file, "timestamp", *times) == elapsed
    else:
        with pytest.raises(InputError, match="next day"):
            seconds(file, "timestamp", *times)


@pytest.mark.parametrize(("time", "tokens"), [("0,5", None), ("1", None), ("0.5", 2)])
def test_a_point_before_three_zeros_needs_other_points_beside_it(file, time, tokens):
    path = file(f"timestamp,{LENGTHS}".replace(",", "\t"), f"{time}\t2.000\t1")
    if tokens:
        assert read_trace(Trace(path=path)).prompt_len.tolist() == [tokens]
    else:
        with pytest.raises(InputError, match="set `decimal`"):
            read_trace(Trace(path=path))
        assert read_trace(Trace(path=path, decimal=",")).prompt_len.tolist() == [2000]


def test_a_scenarios_count_with_such_a_point_is_refused(file):
    with pytest.raises(InputError, match=r"prompt_len: 2\.000 could mean thousands"):
        read_scenario(file("workload: {requests: [{at_ms: 1.000, prompt_len: 2.000}]}"))


@pytest.mark.parametrize("null", ["NULL", "NaN", "None", "#N/A", "\\N"])
def test_a_null_is_no_hash_and_no_session(file, null):
    header = f"timestamp,{LENGTHS},hash_ids,session_id"
    trace = read_trace(Trace(path=file(header, *[f"0,9,1,{null},{null}"] * 2)))
    assert (trace.report["without_hashes"], trace.turns) == (2, {})
    with pytest.raises(InputError, match=r":2: hash_ids.*null"):
        read_trace(Trace(path=file(header, f"0,600,1,1 {null},a")))


def test_a_json_array_may_be_one_long_line(file):
    row = {"timestamp": 0, "input_length": 5, "output_length": 1, "note": "x" * 10**6}
    assert read_trace(Trace(path=file(json.dumps([row] * 18)))).report["rows"] == 18


@pytest.mark.parametrize("hashes", [[0] * 32_768, "0 " * 32_768], ids=["list", "text"])
def test_a_small_parquet_file_with_vast_lists_is_refused_unread(tmp_path, hashes):
    lengths = {"timestamp": [0] * 60, "input_length": [2**24] * 60, "output_length": [1] * 60}
    part = pa.table(lengths | {"hash_ids": pa.array([hashes]).take(np.zeros(60, int))})
    with pq.ParquetWriter(tmp_path / "t", part.schema, compression="zstd") as writer:
        for _ in range(10):
            writer.write_table(part)
    with pytest.raises(InputError, match="unpack to over"):
        read_trace(Trace(path=tmp_path / "t", limit=10))

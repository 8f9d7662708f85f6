"""pytest-benchmark's JSON as rows of measured values.

An entry is always a time. Those of our own benchmarks say in `extra_info` what was timed and by
which clock, and list there the figures that are no times, such as ratios and errors.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario import limits

# Every other column is a parameter of the case, and is empty where a benchmark has no such one.
MEASURE = ("benchmark", "subject", "value", "unit")
CONTEXT = ("cpu", "gpu", "software", "date")
OPTIONAL = ("noise", "machine")  # older files lack them
FIXED = (*MEASURE, *OPTIONAL, *CONTEXT)
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def seconds_in(unit: str) -> float | None:
    """How long 1 is in a unit such as `us` or `ns/block`; None if it is no unit of time."""
    return _SECONDS.get(unit.partition("/")[0])


def machine_id(*names: str) -> str:
    """Tells hosts with the same processor apart, and can be published."""
    return "m" + hashlib.sha256(" ".join(names).encode()).hexdigest()[:8]


def rows_of(entry: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """An entry's median time and its other figures, without their context."""
    extra, stats = entry.get("extra_info") or {}, entry["stats"]
    if time := extra.get("time", _described(entry)):
        yield time | summed_up(stats, _SECONDS[time["unit"].split("/")[0]])
    yield from extra.get("figures", ())


def summed_up(stats: Mapping[str, Any], unit: float = 1.0) -> dict[str, float]:
    """The `value` and `noise` of some rounds, from their median, min, iqr and number."""
    median = stats["median"]
    # Unlike the standard deviation, neither of these grows with one stalled round.
    spread = max(stats["iqr"], median - stats["min"])
    noise = {"noise": round(spread / median, 3)} if stats["rounds"] > 1 and median > 0 else {}
    return {"value": float(f"{median / unit:.5g}")} | noise


def _described(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A test that used the `benchmark` fixture by itself."""
    place, _, name = entry["fullname"].partition("[")[0].rpartition("::")
    case = entry.get("params") or {}
    if set(case) & set(FIXED) or not all(isinstance(x, str | int | float) for x in case.values()):
        case = {"param": entry["param"]}
    return {"benchmark": name, "subject": place or name, "unit": "s"} | case


def read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        if path.stat().st_size > limits.BENCHMARK_BYTES:
            raise InputError(f"{path}: larger than the limit of {limits.BENCHMARK_BYTES >> 20} MiB")
        saved = json.loads(path.read_bytes())
        context = saved.get("context") or _context_of(saved)
        context = {name: str(context[name]) for name in ("machine", *CONTEXT)}
        rows = [row | context for entry in saved["benchmarks"] for row in rows_of(entry)]
        return [row | {name: (float if name == "value" else str)(row[name]) for name in MEASURE}
                for row in rows]  # fmt: skip
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: is not pytest-benchmark's JSON: {cause}") from None


def _context_of(saved: Mapping[str, Any]) -> dict[str, str]:
    host = saved["machine_info"]
    cpu = host.get("cpu", {})
    return {
        "machine": machine_id(host.get("node", "")),
        "cpu": f"{cpu.get('brand_raw', host.get('processor'))}, {cpu.get('count')} cores",
        "gpu": "",
        "software": f"Python {host.get('python_version')}",
        "date": saved.get("datetime", "")[:10],
    }

"""The results that the first release gave, which every later version must repeat.

`python -m tests.pins.pinned NAME...` renews those pins. Renew one only if its result was wrong.
"""

import csv
import json
import lzma
import math
import sys
import zlib
from functools import cache
from pathlib import Path

import testbed

PINS = Path(__file__).with_name("pins.csv")
SCENARIOS = Path(__file__).with_name("generated.json.xz")
COLUMNS = {
    "logprobs": ("logprobs", "cumulative_logprob", "top_tokens", "top_logprobs", "score"),
    "text": ("text",),
    "results": (
        *("id", "submission", "sample", "outcome", "first_token_ms", "finish_ms", "cached_tokens"),
        *("preemptions", "replica", "embedding", "attempts", "transferred_tokens"),
    ),
}
CHUNKS = ("id", "submission", "sample", "time_ms", "tokens", "logprobs", "final", "outcome")


def token_keys(mapping):
    """JSON has made text of the tokens in `logit_bias`."""
    return {int(key) if key.isdecimal() else key: value for key, value in mapping.items()}


@cache
def generated():
    """Scenarios by name. They are stored whole, since the fuzzer's seeds change their meaning."""
    return json.loads(lzma.decompress(SCENARIOS.read_bytes()), object_hook=token_keys)


def pins():
    with PINS.open(newline="") as file:
        return {row.pop("name"): row for row in csv.DictReader(file)}


def values(column):
    """Missing text is NaN in pandas 3, which made the pins, and None in pandas 2."""
    is_text = column.name in ("text", "outcome")
    return [math.nan if is_text and value is None else value for value in column.tolist()]


def checksum(table, names):
    if table is None or table.empty:
        return ""
    plain = json.dumps([values(table[name]) for name in names], default=lambda a: a.tolist())
    return f"{zlib.crc32(plain.encode()):08x}"


def measure(name, backend="cpu", overrides=None):
    run = testbed.run(generated().get(name, name), backend, {"version": 1} | (overrides or {}))
    return {
        "digest": run.summary["digest"][:12],
        "token_digest": run.summary["token_digest"][:12],
        **{what: checksum(run.requests, names) for what, names in COLUMNS.items()},
        "chunks": checksum(run.chunks, CHUNKS),
        "chunk_text": checksum(run.chunks, ["text"]),
    }


def renew(names):
    rows = (pins() if PINS.exists() else {}) | {name: measure(name) for name in names}
    with PINS.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["name", *rows[names[0]]], lineterminator="\n")
        writer.writeheader()
        writer.writerows({"name": name} | row for name, row in rows.items())


if __name__ == "__main__":
    renew(sys.argv[1:])

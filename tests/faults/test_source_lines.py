"""A story names the lines of an engine's source. Here this folder plays that engine."""

import inspect
from pathlib import Path

from testbed.checks.source_lines import Watchpoint, crash_lines
from testbed.core.errors import InvariantError

SOURCE = Path(__file__).parent


def take(refcounts):
    refcounts[0] += 1
    return len(refcounts)


def serve(refcounts):
    take(refcounts)
    raise InvariantError("refcounts", "it was never freed")


def line_of(function, offset):
    return inspect.getsourcelines(function)[1] + offset


def test_a_change_of_a_block_is_traced_to_its_line_and_callers():
    refcounts = [0]
    watchpoint = Watchpoint(SOURCE, lambda: f"refcount {refcounts[0]}", lambda: 5_000_000)
    (change,) = watchpoint.run(lambda: serve(refcounts))
    assert change.strip().startswith(
        f"5 ms  refcount 0 -> refcount 1, at test_source_lines.py:{line_of(take, 1)} take, "
        f"from test_source_lines.py:{line_of(serve, 1)} serve"
    )


def test_a_crash_names_the_engines_last_line():
    error = InvariantError("no_crash", "it raised")
    try:
        take([])
    except IndexError as cause:
        error.__cause__ = cause
    line = line_of(take, 1)
    assert crash_lines(error, SOURCE)[-1] == (
        f"faults/test_source_lines.py:{line} in take: refcounts[0] += 1"
    )
    assert (error.facts["exception"], error.facts["line"]) == ("IndexError", line)

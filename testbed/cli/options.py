"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from testbed.core.errors import InputError

Scenario = Annotated[
    str, Argument(metavar="SCENARIO", help="A YAML file, or a name from `testbed scenarios`.")
]
Trace = Annotated[
    Path | None,
    Option("--trace", metavar="FILE", help="Replay this in place of the trace or the workload."),
]
Backend = Annotated[str, Option("--backend", metavar="B", help="cpu, numba-cuda, cupy or auto.")]
Engine = Annotated[str | None, Option("--engine", metavar="KIND", help="builtin, vllm or sglang.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="a.b=value", help="Change a key of the scenario. Repeatable."),
]
AllowPlugins = Annotated[
    bool, Option("--allow-plugins", help="Run the code that the scenario names as MODULE:NAME.")
]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
Workers = Annotated[
    int | None,
    Option("--workers", min=1, metavar="N", help="Local processes; one a core by default."),
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
]


def numbers(flag: str, text: str | None, kind: type = int) -> list[Any] | None:
    """The value of an option that takes numbers between commas."""
    try:
        return None if text is None else [kind(part) for part in text.rstrip(",").split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} takes {what} between commas, not {text!r}") from None

"""`testbed report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from testbed.cli import options
from testbed.cli.terminal import say
from testbed.core.errors import InputError


def command(
    folders: Annotated[list[Path], Argument(metavar="RUN_DIR...", help="Runs or sweeps.")],
    out: Annotated[Path | None, Option(metavar="FILE.html", help="Write the page here.")] = None,
    perfetto: Annotated[
        Path | None, Option(metavar="FILE.json[.gz]", help="Export one run as a Perfetto trace.")
    ] = None,
    between_ms: Annotated[
        str | None, Option(metavar="START,END", help="Export only this stretch of the run.")
    ] = None,
) -> None:
    """Make one self-contained HTML page from runs or sweeps, or a trace for Perfetto."""
    if out is None and perfetto is None:
        raise InputError("say what to write: --out FILE.html, --perfetto FILE.json or both")
    if between_ms is not None and perfetto is None:
        raise InputError("--between-ms goes with --perfetto")
    if perfetto is not None:
        from testbed.reports.perfetto import to_perfetto

        if len(folders) > 1:
            raise InputError(f"--perfetto exports one run, but {len(folders)} were named")
        if out is not None and out.resolve() == perfetto.resolve():
            raise InputError("--out and --perfetto name the same file")
        stretch = options.numbers("--between-ms", between_ms, float)
        path = to_perfetto(folders[0], perfetto, between_ms=stretch)
        say(f"Saved {path}; open it at https://ui.perfetto.dev")
    if out is not None:
        from testbed.reports.page import report

        say(f"Saved {report(folders, out)}")

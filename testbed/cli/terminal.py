"""Output for people. Text from users stays text: it never acts as markup or as an escape code."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from testbed.results.display import printable


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print lines. Control characters, and those that the terminal lacks, are escaped."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    text = "\n".join(map(printable, lines))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def complain(message: str) -> None:
    say(*message.split("\n"), file=sys.stderr)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _counter(total: int, reports: int, report: Callable[[int], None]) -> Callable[[], None]:
    counts, stride = itertools.count(1), max(total // reports, 1)

    def advance() -> None:
        done = next(counts)
        if done % stride == 0 or done == total:
            report(done)

    return advance


@contextmanager
def progress_bar(
    unit: str, plain_lines: bool = False
) -> Iterator[Callable[[int], Callable[[], None]] | None]:
    """A function that takes the total and returns what to call for each item.

    Off a terminal there is none, unless `plain_lines` asks for a line at each twentieth.
    """

    def in_lines(total: int) -> Callable[[], None]:
        return _counter(total, 20, lambda done: complain(f"{done:,} of {total:,} {unit}"))

    if not sys.stderr.isatty():
        yield in_lines if plain_lines else None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("reading", total=None)

        def start(total: int) -> Callable[[], None]:
            bar.update(task, total=total, description=f"{unit} (a first run compiles kernels)")
            return _counter(total, 1000, lambda n: bar.update(task, completed=n, description=unit))

        yield start

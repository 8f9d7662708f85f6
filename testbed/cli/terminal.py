"""Output for people. Text from users stays text: it never acts as markup or as an escape code."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(*lines: str, file: IO[str] | None = None) -> None:
    """Print lines. Control characters, and those that the terminal lacks, are escaped."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    text = "\n".join(map(printable, lines))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def complain(message: str) -> None:
    say(*message.split("\n"), file=sys.stderr)


def figure(value: Any) -> str:
    """A cell of a table: numbers with thousands marks and a sensible number of digits."""
    if value is None or value != value:
        return "-"
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.0f}" if size >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int], Callable[[], None]] | None]:
    """On a terminal, a function that takes the total and returns what to call for each item."""
    if not sys.stderr.isatty():
        yield None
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
            done, stride = 0, max(total // 1000, 1)

            def advance() -> None:
                nonlocal done
                done += 1
                if done % stride == 0:
                    bar.update(task, completed=done, description=unit)

            return advance

        yield start

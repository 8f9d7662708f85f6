"""The `testbed` command. Each command is a module with a `command` function or a Typer `app`."""

import atexit
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NoReturn

import typer

from testbed import __version__
from testbed.cli.terminal import complain
from testbed.core.errors import BackendError, InputError, InvariantError

COMMANDS = (
    "run",
    "diff",
    "compare",
    "report",
    "sweep",
    "scenarios",
    "schema",
    "faults",
    "fuzz",
    "check",
    "bench",
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # A polite kill unwinds as Ctrl-C does, so that unfinished output is removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    previous_hook = sys.unraisablehook
    sys.unraisablehook = partial(_repeat_lost_signal, previous_hook)
    # Imports make many objects that never die; looking at them less saves a sixth of a short run.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    atexit.register(gc.freeze)
    try:
        _application(arguments[0] if arguments else "")(arguments, prog_name="testbed")
    except InvariantError as error:
        complain(str(error))
        sys.exit(1)
    except (InputError, BackendError) as error:
        complain(f"error: {error}")
        sys.exit(2)
    except MemoryError as error:
        complain(f"error: out of memory; try a smaller pool, batch or vocabulary. {error}")
        sys.exit(2)
    except OSError as error:
        complain(f"error: {error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # stdout may be what cannot be written
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, previous)
        sys.unraisablehook = previous_hook
        gc.set_threshold(*thresholds)
    sys.exit(0)


def _repeat_lost_signal(otherwise: Callable[[Any], object], lost: Any) -> None:
    """Python drops an exception in a finaliser, and loading a kernel runs many of those."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        number = signal.SIGINT
    elif isinstance(lost.exc_value, SystemExit) and lost.exc_value.code == 128 + signal.SIGTERM:
        number = signal.SIGTERM
    else:
        otherwise(lost)
        return
    threading.Timer(0.1, os.kill, (os.getpid(), number)).start()  # at once, it would be lost here


def _application(wanted: str) -> typer.Typer:
    """Only the command that was asked for is imported, so that the others cost it no time."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"decode-testbed {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Simulate the decode loop of an LLM server with real sampling and KV pool kernels.

    Exit status: 0 fine; 1 an invariant broke, a check failed or two runs differ; 2 bad input.
    """

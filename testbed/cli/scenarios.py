"""`testbed scenarios`."""

from typing import Annotated

import typer

from testbed.cli.terminal import say
from testbed.core.errors import InputError


def command(
    name: Annotated[str | None, typer.Argument(help="Print this one, to copy and change.")] = None,
) -> None:
    """List the bundled scenarios, or print one."""
    from testbed.core.arguments import nearest
    from testbed.scenario.read import bundled_scenarios

    texts = {key: path.read_text("utf-8") for key, path in bundled_scenarios().items()}
    if name is None:
        width = max(map(len, texts))
        firsts = {key: text.partition("\n")[0].lstrip("# ") for key, text in texts.items()}
        say(*(f"{key:<{width}}  {first}" for key, first in firsts.items()))
    elif name in texts:
        say(*texts[name].splitlines())
    else:
        raise InputError(f"no bundled scenario {name!r}{nearest(name, texts)}")

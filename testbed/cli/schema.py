"""`testbed schema`."""

import json
from typing import Annotated

import typer


def command(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print tables of keys.")] = False,
) -> None:
    """Print the JSON Schema of scenarios, for editors."""
    from testbed.scenario import reference

    print(
        reference.markdown().rstrip() if markdown else json.dumps(reference.json_schema(), indent=1)
    )

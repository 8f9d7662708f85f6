"""`testbed bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from testbed.cli import options
from testbed.cli.terminal import aligned, say
from testbed.core.errors import InputError
from testbed.core.overwriting import Made, checked_target
from testbed.results.atomic import write_file
from testbed.results.display import figure, to_csv

app = typer.Typer(no_args_is_help=True, help="Time kernels beside their peers.")


@app.command()
def sampler(
    name: Annotated[
        str | None, typer.Argument(metavar="[MODULE:NAME]", help="A sampler of your own.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, gpu, or auto: a GPU if there is one.")] = "auto",
    rows: Annotated[str, typer.Option(help="Batch sizes, such as 1,64,1024.")] = "",
    vocab: Annotated[str, typer.Option(help="Vocabulary sizes.")] = "",
    dtype: Annotated[str, typer.Option(help="Of float32, float16, bfloat16.")] = "",
    shape: Annotated[str, typer.Option(help="Of zipf, flat, equal, sorted, masked.")] = "",
    logits: Annotated[
        list[Path] | None, typer.Option(help="An .npy file of saved logits; may be repeated.")
    ] = None,
    filters: Annotated[
        str, typer.Option("--filter", help="Of k50_p90, k1000, p95, plain, greedy, mixed, parts.")
    ] = "",
    peers: Annotated[bool, typer.Option(help="Time the peers that are installed.")] = True,
    out: Annotated[Path | None, typer.Option(help="Save the results as CSV.")] = None,
) -> None:
    """Time our sampler, yours and the peers against one read of the logits.

    Outputs are checked before they are timed. With none of --rows, --vocab, --dtype, --shape,
    --logits and --filter, it runs a standard set; with any, every combination of their values.
    """
    import pandas as pd

    from testbed.adapters.samplers import find_sampler
    from testbed.tools.bench import cells
    from testbed.tools.bench import sampler as bench

    user = find_sampler(name) if name else None
    on_gpu = _on_gpu(device, user)
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"--out must name a file in a folder that exists, not {out}")
    if out:
        checked_target(out, Made.SAMPLER_TABLE)
    if others := [str(path) for path in logits or () if path.suffix != ".npy"]:
        raise InputError(f"--logits takes .npy files, not {others[0]}")
    if rows or vocab or dtype or shape or logits or filters:
        chosen = cells.grid(
            options.numbers("--vocab", vocab or None) or [128_256],
            _words(dtype or _usual_dtype(on_gpu, user)),
            options.numbers("--rows", rows or None) or [64],
            [*_words(shape), *map(str, logits or ())] or ["zipf"],
            _words(filters or "k50_p90,p95"),
        )
    else:
        chosen = cells.standard(on_gpu, _usual_dtype(on_gpu, user))

    records: list[dict[str, Any]] = []
    for found in bench.measure(chosen, bench.entries(on_gpu, user, peers)):
        say(*([] if records else [found[0]["device"]]), "", *_table(found))
        records += found
    results = pd.DataFrame(records)
    if out:
        write_file(out, to_csv(results, float_format="%.2f"), Made.SAMPLER_TABLE)
    for each, mean, worst, count in bench.speedups(results).itertuples():
        say("", f"{each}: {mean:.3g}x the fastest peer in {count} cells, and {worst:.3g}x at worst")
    if user and not (results.role == bench.USER).any():
        raise InputError(f"{name} supports none of these cells: choose --filter and --dtype")
    if not results.ok[results.role != bench.PEER].all():
        raise typer.Exit(1)


def _on_gpu(device: str, user: Any) -> bool:
    from testbed import backends

    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f"--device must be auto, cpu or gpu, not {device!r}")
    if user is None:
        return backends.best_gpu() is not None if device == "auto" else device == "gpu"
    if device not in ("auto", "gpu" if user.device >= 0 else "cpu"):
        raise InputError(f"{user.name} takes {user.declared.arrays} arrays: drop --device {device}")
    return bool(user.device >= 0)


def _usual_dtype(on_gpu: bool, user: Any) -> str:
    usual = "bfloat16" if on_gpu else "float32"
    return usual if user is None or usual in user.declared.dtypes else user.declared.dtypes[0]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _table(records: list[dict[str, Any]]) -> list[str]:
    title = "{rows:,} x {vocab:,} {dtype}, {shape}, {filter}".format(**records[0])
    lines = [[title.ljust(44), "us", "reads", "host us"]]
    lines.append(["  one read of the logits", figure(records[0]["floor_us"]), "1", "-"])
    notes = []
    for record in records:
        eager = " (no graph)" if record["host_us"] > 0 and not record["captured"] else ""
        figures = record["us"], round(record["us"] / record["floor_us"], 2), record["host_us"]
        lines.append([f"  {record['sampler']}{eager}", *map(figure, figures)])
        if record["note"]:
            notes.append(f"  {record['sampler']} was not timed: {record['note']}")
    return aligned(lines) + notes

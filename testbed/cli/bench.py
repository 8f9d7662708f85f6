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
    suite: Annotated[str, typer.Option(help="Of step, variants, grid, standard.")] = "",
    case: Annotated[str, typer.Option(help="Only these of a suite's cases or filters.")] = "",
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
    peer: Annotated[str, typer.Option(help="Only these peers, such as vllm,flashinfer.")] = "",
    backend: Annotated[str, typer.Option(help="Only these of our back ends.")] = "",
    benchmark_out: Annotated[
        Path | None, typer.Option(help="Save the results as pytest --benchmark does.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save the results as CSV.")] = None,
) -> None:
    """Time our sampler, yours and the peers against one read of the logits.

    Outputs are checked before they are timed. By default it runs the suites step and standard.
    Without --suite, any of --rows, --vocab, --dtype, --shape, --logits and --filter asks for
    every combination of their values instead.
    """
    from testbed.adapters.samplers import find_sampler
    from testbed.results.benchmarks import save_benchmarks
    from testbed.tools.bench import cells, entries
    from testbed.tools.bench import sampler as bench
    from testbed.tools.bench.context import context

    user = find_sampler(name) if name else None
    on_gpu = _on_gpu("cpu" if (device, backend) == ("auto", "cpu") else device, user)
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"--out must name a file in a folder that exists, not {out}")
    out = out and checked_target(out, Made.SAMPLER_TABLE)
    benchmark_out = benchmark_out and checked_target(benchmark_out, Made.BENCHMARK_TABLE)
    if out and benchmark_out and out.resolve() == benchmark_out.resolve():
        raise InputError("--out and --benchmark-out must name two files")
    if others := [str(path) for path in logits or () if path.suffix != ".npy"]:
        raise InputError(f"--logits takes .npy files, not {others[0]}")
    batches = options.numbers("--rows", rows or None) or []
    vocabs = options.numbers("--vocab", vocab or None) or []
    dtypes = _words(dtype) or [_usual_dtype(on_gpu, user)]
    if (suite or case) and (shape or logits or filters):
        raise InputError("a suite has its own --shape, --logits and --filter; --case picks from it")
    if suite or case or not (rows or vocab or dtype or shape or logits or filters):
        suites = _words(suite or ("step,variants" if case else "step,standard"))
        sizes = dtypes if dtype or user else [], batches, vocabs
        chosen = [x for each in dict.fromkeys(suites) for x in bench.suite(each, on_gpu, *sizes)]
        chosen = _only(chosen, _words(case))
    else:
        shapes = [*_words(shape), *map(str, logits or ())] or ["zipf"]
        filter_names = _words(filters or "k50_p90,p95")
        chosen = cells.grid(vocabs or [128_256], dtypes, batches or [64], shapes, filter_names)

    records: list[dict[str, Any]] = []
    figures: list[dict[str, Any]] = []
    contestants = entries.entries(on_gpu, user, peers, _words(backend), _words(peer), say)
    for found in bench.measure(chosen, contestants):
        say(*([] if records else [found[0]["device"]]), "", *_table(found))
        records += found
        figures += [each.row() for each in bench.figures_of(found)]
        if out:  # after every cell, so that a run that is cut short keeps what it has
            write_file(
                out, to_csv(bench.table_of(records), float_format="%.2f"), Made.SAMPLER_TABLE
            )
        if benchmark_out and figures:
            machine = context()
            save_benchmarks((row | machine for row in figures), benchmark_out)
    results = bench.table_of(records)
    for (part, each), mean, worst, count in bench.speedups(results).itertuples():
        lead = f"{mean:.3g}x the fastest peer in {count} cells, and {worst:.3g}x at worst"
        say("", f"{each}, {part} suite: {lead}")
    if user and not (results.role == entries.USER).any():
        raise InputError(f"{name} supports none of these cells: choose --filter and --dtype")
    if not results.ok[results.role != entries.PEER].all():
        raise typer.Exit(1)


def _only(chosen: list[Any], cases: list[str]) -> list[Any]:
    known = dict.fromkeys(cell.filter for cell in chosen)
    if unknown := [case for case in cases if case not in known]:
        raise InputError(f"--case takes {', '.join(known)}, not {unknown[0]!r}")
    return [cell for cell in chosen if not cases or cell.filter in cases]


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

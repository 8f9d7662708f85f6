"""Renew samplers.md, samplers.png and samplers.ipynb from the benchmarks-sampler-*.csv beside them.

python reports/make_samplers.py
"""

import statistics
import tempfile
from pathlib import Path

import testbed
from testbed import figures
from testbed.figures.sampler_speed import STEP_CASES

HERE = Path(__file__).parent
OURS = ["cupy", "numba-cuda", "cpu"]
CELL = ["vocab", "dtype", "shape", "filter", "rows"]
NAMES = STEP_CASES | {
    "penalties_100": "penalties over 100 tokens",
    "penalties_100k": "penalties over 100,000 tokens",
    "mask_ten": "a mask that allows 10 tokens",
    "mask_most": "a mask that allows 99.9%",
    "bias": "a bias on 100 tokens",
    "some_penalties": "penalties in one row of 8",
    "some_masks": "a mask in one row of 8",
    "some_drafts": "drafts in one row of 8",
}
# A case, and the same call without its feature.
BARE = {"logprob": "plain"} | {
    name: "k50_p90" for name in NAMES if any(x in name for x in ("top20", "pen", "mask", "bias"))
}


def load():
    return testbed.load_benchmarks(*sorted(HERE.glob("benchmarks-sampler-*.csv")))


def times(results, device, *benchmarks):
    """A row for each cell and a column for each sampler, with `peer` for the fastest of those."""
    part = results[results.benchmark.isin(benchmarks) & (results.device == device)]
    wide = part.pivot(index=CELL, columns="subject", values="value")
    wide = wide.loc[list(dict.fromkeys(map(tuple, part[CELL].to_numpy())))]
    peers = [name for name in wide if name not in (*OURS, "floor")]
    return wide.assign(peer=wide[peers].min(axis=1)).reset_index()


def number(value):
    return "-" if value != value else f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}"


def table(header, rows):
    lines = [list(header), ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def by_rows(cells, heading, label, show):
    """A table with a column for each batch size."""
    sizes, lines = sorted(set(cells.rows.tolist())), {}
    for _, cell in cells.iterrows():
        lines.setdefault(label(cell), {})[cell.rows] = show(cell)
    header = [heading, *(f"{size:,} row{'s' * (size > 1)}" for size in sizes)]
    return table(
        header, [[name, *(x.get(size, "") for size in sizes)] for name, x in lines.items()]
    )


def case_name(cell):
    return NAMES[cell["filter"]]


def side_by_side(cell):
    return " / ".join(number(cell[name]) for name in (*OURS, "peer") if name in cell)


def summary(name, cells):
    """Ours over the fastest peer of each cell."""
    for ours in filter(cells.__contains__, OURS):
        both = cells.dropna(subset=[ours, "peer"])
        ratios, lags = both.peer / both[ours], (both[ours] - both.peer).clip(lower=0)
        lag = f"{(lags > 0).sum()}, by {lags.max():.1f} µs at most" if lags.any() else "none"
        mean = statistics.geometric_mean(ratios)
        yield [name, f"`{ours}`", len(both), f"{mean:.2f}x", f"{ratios.min():.2f}x", lag]


def behind(name, cells):
    for _, cell in cells[cells.cupy > cells.peer].iterrows():
        logits = f"{cell.rows:,} x {cell.vocab:,} {cell['dtype']}, {cell['shape']}"
        case = NAMES.get(cell["filter"], cell["filter"])
        yield [name, case, logits, number(cell.cupy), number(cell.peer)]


def over_bare(cells, ours):
    bare = cells.set_index(["filter", "rows"])[ours]
    return by_rows(
        cells[cells["filter"].isin(BARE)],
        "Case",
        case_name,
        lambda cell: f"{cell[ours] / bare[BARE[cell['filter']], cell.rows]:.2f}x",
    )


def machine(results, device):
    first = results[results.device == device].iloc[-1]
    return f"{first[device]} ({first.software}), on {first.date}"


def gpu_sections(results):
    suites = {
        name: times(results, "gpu", f"sampler.{name}") for name in ("step", "variants", "grid")
    }
    step = suites["step"]
    both = times(results, "gpu", "sampler.step", "sampler.variants")
    header = ["Suite", "Ours", "Cells", "Geometric mean", "Worst cell", "Cells behind"]
    languages = (step["numba-cuda"] / step["cupy"]).dropna()
    yield f"## On a GPU\n\nOne {machine(results, 'gpu')}. Speed over the fastest peer of each cell:"
    yield table(header, [row for each in suites.items() for row in summary(*each)])
    yield "The cells in which `cupy` is behind:"
    yield table(
        ["Suite", "Case", "Logits", "`cupy`, µs", "Fastest peer, µs"],
        [row for each in suites.items() for row in behind(*each)],
    )
    yield (
        f"In a step, `numba-cuda` takes {statistics.geometric_mean(languages):.2f}x the time of "
        f"`cupy` as a geometric mean, and {languages.max():.2f}x at worst."
    )
    yield "![An engine step's sampling by batch size, beside the peers](samplers.png)"
    yield "### An engine's step"
    yield (
        "Microseconds for `cupy` / `numba-cuda` / the fastest peer. Rows have 151,936 bfloat16 "
        'logits. "k, p" stands for k=50 and p=0.9, which the last eight cases also have. Unless a '
        "case says otherwise, penalties are over 4,096 tokens and a mask allows half the tokens. "
        "We read the whole history in each call, while the peers' token counts are ready."
    )
    yield by_rows(both, "Case", case_name, side_by_side)
    yield "`cupy`'s time over that of the same call without the feature:"
    yield over_bare(both, "cupy")
    yield from bare_sections(results, suites["grid"])


def bare_sections(results, grid):
    usual = grid[(grid.vocab == 128_256) & (grid.dtype == "bfloat16")]
    reads = (grid.cupy / grid.floor)[grid.rows == grid.rows.max()]
    yield "### Bare calls\n\nThe grid's 128,256 bfloat16 logits, in the same form:"
    yield by_rows(usual, "Rows, filter", lambda x: f"{x['shape']}, {x['filter']}", side_by_side)
    yield (
        f"Over the whole grid, at {grid.rows.max():,} rows `cupy` takes {reads.min():.2f} to "
        f"{reads.max():.1f} times as long as one read of the logits."
    )
    calls = results[(results.benchmark == "sampler.call") & (results.subject == "cupy")]
    yield "The host's time for a call of 8 rows on `cupy`, beside torch's smallest operation:"
    yield table(calls.through, [[f"{value:.0f} µs" for value in calls.value]])


def cpu_sections(results):
    cells = times(results, "cpu", "sampler.step", "sampler.variants")
    bare = cells.set_index("filter").cpu
    yield (
        f"## On the CPU\n\nOne thread of a shared {machine(results, 'cpu')}, in CPU time. A step "
        f"has {cells.rows.max()} rows of 151,936 float32 logits, written just before the call. "
        "The peers leave out the presence penalty, and have no verifier for a batch."
    )
    yield table(
        ["Case", "`cpu`, ms", "Over the bare call", "transformers, ms", "torch, ms"],
        [
            [
                case_name(cell),
                f"{cell.cpu / 1e3:.2f}",
                f"{cell.cpu / bare[BARE[cell['filter']]]:.1f}x" if cell["filter"] in BARE else "",
                number(cell.transformers / 1e3),
                number(cell.torch / 1e3),
            ]
            for _, cell in cells.iterrows()
        ],
    )
    standard = times(results, "cpu", "sampler")
    [[_, _, count, mean, worst, _]] = summary("", standard)
    reads = standard.cpu / standard.floor
    yield (
        f"On the {count} cells of the standard suite, with 64 rows each, `cpu` is {mean} as fast "
        f"as the faster peer as a geometric mean, and {worst} at worst. It takes "
        f"{reads.min():.1f} to {reads.max():.1f} times as long as one read."
    )


def report(results):
    opening = (
        "# The sampler's speed\n\n[Benchmarks](../docs/benchmarks.md#the-sampler) gives the peers "
        "and the method. `python reports/make_samplers.py` writes this page\nfrom what "
        "`testbed bench sampler --benchmark-out` saved, and [the notebook](samplers.ipynb) "
        "explores the same files."
    )
    return "\n\n".join([opening, *gpu_sections(results), *cpu_sections(results)]) + "\n"


def main():
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager

    results = load()
    (HERE / "samplers.md").write_text(report(results), encoding="utf-8")
    figures.samplers(results, benchmark="sampler.step").savefig(HERE / "samplers.png", dpi=120)
    notebook = nbformat.read(HERE / "samplers.ipynb", as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        options = {"record_timing": False, "resources": {"metadata": {"path": HERE}}}
        nbclient.NotebookClient(notebook, kernel, **options).execute(cleanup_kc=True)
    nbformat.write(notebook, HERE / "samplers.ipynb")


if __name__ == "__main__":
    main()

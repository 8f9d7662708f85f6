"""`testbed check`."""

import tempfile
from typing import Annotated

import typer

from testbed.cli.terminal import say

app = typer.Typer(no_args_is_help=True, help="Test someone else's sampler or block pool.")


@app.command()
def sampler(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:NAME",
            help="Yours, or one of cpu, numba-cuda, cupy, transformers, torch, torch-cuda, "
            "flashinfer, flashinfer-logits, flashinfer-cake, vllm.",
        ),
    ],
    verifier: Annotated[
        bool,
        typer.Option(
            "--verifier",
            help="Test the verifier of drafts of cpu, numba-cuda, cupy, flashinfer or vllm. "
            "Yours is known by its parameter draft_tokens.",
        ),
    ] = False,
    draws: Annotated[
        int, typer.Option(min=1000, max=10**9, help="More draws find a smaller bias.")
    ] = 200_000,
    seed: Annotated[int, typer.Option(min=0, help="Of the seeds given to the sampler.")] = 0,
    only: Annotated[
        list[str] | None, typer.Option(help="Run this check alone; may be repeated.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on other conventions and on rounding too.")
    ] = False,
) -> None:
    """Test a sampler from its tokens, and show the smallest input on which it is wrong."""
    from testbed.adapters.samplers import find_sampler, version_of
    from testbed.adapters.verifiers import find_verifier
    from testbed.checks.sampler import FALSE_ALARM, check_sampler

    outside = find_verifier(name) if verifier else find_sampler(name)
    say(f"{name} {version_of(name)}".strip())
    found = check_sampler(
        outside,
        draws=draws,
        seed=seed,
        only=only or (),
        report=lambda finding: say(*str(finding).splitlines()),
    )
    failed = [finding.check for finding in found if finding.fails(strict)]
    say(
        f"Failed: {', '.join(failed)}." if failed else "No check failed.",
        f"Chance alone fails a sound sampler with probability under {FALSE_ALARM:g}.",
    )
    if failed:
        raise typer.Exit(1)


@app.command()
def pool(
    name: Annotated[
        str,
        typer.Argument(metavar="MODULE:NAME", help="Yours, or one of cpu, numba-cuda, cupy, vllm."),
    ],
    examples: Annotated[int, typer.Option(min=1, help="Random histories to try.")] = 500,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="The most steps in each.")] = 30,
    seed: Annotated[int, typer.Option(min=0, help="Of the histories.")] = 0,
    misuse: Annotated[
        bool, typer.Option(help="Demand an error for releasing what is not held.")
    ] = True,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on other block ids and cache hits too.")
    ] = False,
) -> None:
    """Test a block pool, and show the shortest sequence of operations that breaks it."""
    # Hypothesis would otherwise leave a folder in the working directory.
    with tempfile.TemporaryDirectory() as scratch:
        from hypothesis.configuration import set_hypothesis_home_dir

        from testbed.checks.pool import check_pool, find_pool

        set_hypothesis_home_dir(scratch)
        try:
            options = {"examples": examples, "steps": steps, "seed": seed}
            report = check_pool(find_pool(name), **options, misuse=misuse, strict=strict)
        finally:
            set_hypothesis_home_dir(None)
    say(*str(report).splitlines())
    if not report.ok:
        raise typer.Exit(1)

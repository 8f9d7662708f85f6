"""`testbed run`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from testbed.cli import options
from testbed.cli.terminal import aligned, complain, progress_bar, say
from testbed.results.display import figure, setup
from testbed.results.summary import LATENCY_NAMES


def command(
    scenario: options.Scenario,
    trace: options.Trace = None,
    backend: options.Backend = "auto",
    engine: options.Engine = None,
    overrides: options.Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the run here.")] = None,
    as_json: options.Json = False,
    allow_plugins: options.AllowPlugins = False,
) -> None:
    """Run a scenario and print its summary."""
    from testbed.scenario.read import Draft

    resolved = (
        Draft.of(scenario, trace).changed(overrides).with_engine(engine).validate(allow_plugins)
    )
    with progress_bar("requests") as progress, redirect_stdout(sys.stderr):  # plug-ins may print
        from testbed.simulate import simulate

        summary = simulate(resolved, backend, out, keep_tables=False, progress=progress).summary
    if as_json:
        print(json.dumps(summary, indent=2), flush=True)
    else:
        say(
            *describe(summary),
            "",
            f"Saved in {out}" if out else "Not saved; --out DIR saves a run.",
        )
    for miss in summary["unmet"]:
        complain(f"expectation not met: {miss}")
    if summary["unmet"] or summary["leaked_blocks"] or summary["open_requests"]:
        raise typer.Exit(1)


def describe(summary: dict[str, Any]) -> list[str]:
    shown = {key: figure(value) for key, value in summary.items()}
    outcomes = ", ".join(
        f"{count:,} {name}" for name, count in summary["outcomes"].items() if count
    )
    simulated = setup(summary)
    facts: dict[str, str] = {
        **{name: simulated[name] for name in ("model", "GPUs") if name in simulated},
        "outcomes": outcomes or "none",
        "tokens": f"{shown['prompt_tokens']} prompt, {shown['cached_tokens']} of them cached "
        f"({summary['cache_hit_share'] or 0:.1%}); {shown['output_tokens']} output "
        f"({shown['output_tokens_per_s']} a second)",
        "pool": f"{shown['peak_blocks']} of {simulated['blocks of a replica']} blocks at the peak, "
        f"{shown['preemptions']} preemptions",
        "audit": f"{shown['leaked_blocks']} leaked blocks, {shown['open_requests']} open requests",
    }
    if (engine := summary["engine"])["kind"] != "builtin":
        facts["engine"] = f"{engine['kind']} {engine['version']}"
    if len(tiers := summary["cached_tokens_by_tier"]) > 1:
        facts["cached"] = ", ".join(f"{count:,} from {name}" for name, count in tiers.items())
    if drafts := summary.get("speculative"):
        facts["drafts"] = f"{drafts['accepted']:,} of {drafts['drafted']:,} accepted"
    if goodput := summary.get("goodput"):
        facts["goodput"] = (
            f"{goodput['met']:,} met the limits ({goodput['share'] or 0:.1%}, "
            f"{figure(goodput['per_s'])} a second), {goodput['missed']:,} missed"
        )
    if errors := summary["teardown_errors"]:
        facts["teardown"] = f"went on after {len(errors):,} exceptions; the first was {errors[0]}"
    facts |= {"digest": summary["digest"], "token digest": summary["token_digest"]}
    latencies = [
        [label, *map(figure, summary[key].values())]
        for key, label in LATENCY_NAMES.items()
        if key in summary
    ]
    return [
        f"{shown['requests']} requests in {shown['steps']} steps: "
        f"{shown['simulated_s']} s simulated in {summary['wall_s']:.2f} s on {summary['backend']}",
        "",
        *(f"{name:<14}{text}" for name, text in facts.items()),
        "",
        *aligned([["latency in ms", *summary["e2e_ms"]], *latencies]),
        *(f"note: {note}" for note in summary["notes"]),
    ]

"""Numbers and users' text as people read them, in the terminal, figures, HTML and CSV."""

from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def figure(value: Any) -> str:
    """A cell of a table: numbers with thousands marks and a sensible number of digits."""
    if value is None or value != value:
        return "-"
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.0f}" if size >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def estimate(mean: float, high: float, sign: str) -> str:
    """A mean and, if it has one, the half-width of its interval."""
    half = high - mean
    spread = f" {sign}{figure(float(f'{half:.2g}'))}" if half > 1e-9 * abs(mean) else ""
    return figure(mean) + spread


def shortened(text: str, most: int) -> str:
    """Keeps both ends, as names often differ only in their last characters."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - (most + 1) // 2 :]}"


def setup(summary: Mapping[str, Any]) -> dict[str, str]:
    """What was simulated, as far as the summary says; those of early runs do not."""
    engine, deployment = summary.get("engine"), summary.get("deployment", {})
    words = {"engine": f"{engine.get('kind')} {engine.get('version', '')}"} if engine else {}
    if "model" in deployment:
        words["model"] = deployment["model"]
    if total := deployment.get("parameters"):
        active = deployment["active_parameters"]
        sizes = f"{total / 1e9:.3g}B" + (f", {active / 1e9:.3g}B active" if active < total else "")
        words["model"] += f" ({sizes}; {deployment['weights']} weights, {deployment['kv']} KV)"
    if gpus := deployment.get("tensor_parallel"):
        words["GPUs"] = f"{gpus} x {deployment.get('gpu', 'the profiled GPU')} in each replica"
    if deployment:
        prefill = deployment.get("prefill_replicas")
        words["replicas"] = figure(deployment["replicas"])
        words["replicas"] += f", and {prefill} for prefill" if prefill else ""
        words["blocks of a replica"] = figure(deployment["num_blocks"])
        words["step times"] = deployment["cost"]
    return words


def sequence_name(row: Any) -> str:
    """For a row of the requests table: the caller's id, and what tells its sequences apart."""
    name = f"{row.id} [{row.sample}]" if row.sample else row.id
    return f"{name} (use {row.submission + 1})" if row.submission else name


def to_csv(table: Any, **options: Any) -> str:
    """A DataFrame's CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if risky else cell

    return table.map(inert).rename(columns=inert).to_csv(index=False, **options)

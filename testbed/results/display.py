"""Numbers and users' text as people read them, in the terminal, figures, HTML and CSV."""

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

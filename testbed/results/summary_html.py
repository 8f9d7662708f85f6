"""Summaries as HTML tables, for the report and for Jupyter."""

from collections.abc import Iterable, Mapping
from typing import Any

from testbed.results.display import figure, setup, shortened
from testbed.results.markup import Html, table, tag
from testbed.results.summary import LATENCY_NAMES, STATISTICS, flatten


def facts(summary: Mapping[str, Any]) -> dict[str, str]:
    flat = flatten(summary)

    def shown(key: str, unit: str = "") -> str:
        return "-" if flat.get(key) is None else f"{figure(flat[key])}{unit}"

    def share(key: str) -> str:
        return "-" if flat.get(key) is None else f"{flat[key]:.1%}"

    outcomes = [f"{figure(count)} {name}" for name, count in summary["outcomes"].items() if count]
    by_tier = summary.get("cached_tokens_by_tier", {})
    tiers = ", ".join(f"{figure(count)} {name}" for name, count in by_tier.items())
    drafted, accepted = (flat.get(f"speculative.{key}") or 0 for key in ("drafted", "accepted"))
    return {
        "requests": shown("requests"),
        "sequences by outcome": ", ".join(outcomes) or "none",
        "simulated time": shown("simulated_s", " s"),
        "steps": shown("steps"),
        "prompt tokens": shown("prompt_tokens"),
        "of them cached": f"{shown('cached_tokens')} ({share('cache_hit_share')})",
        **({"cached, by tier": tiers} if len(by_tier) > 1 else {}),
        **({"drafts accepted": f"{accepted:,} of {drafted:,}"} if drafted else {}),
        "output tokens": f"{shown('output_tokens')} ({shown('output_tokens_per_s', ' / s')})",
        **({"within the goodput limits": share("goodput.share")} if "goodput" in summary else {}),
        "peak blocks in use, in one pool": shown("peak_blocks"),
        "preemptions": shown("preemptions"),
        "leaked blocks": shown("leaked_blocks"),
        "open requests": shown("open_requests"),
        "computed in": f"{shown('wall_s', ' s')} on {summary['backend']}",
        "digest": shown("digest"),
        "token digest": shown("token_digest"),
    }


def summary_html(summary: Mapping[str, Any], more_rows: Iterable[list[str]] = ()) -> Html:
    """`more_rows` of latencies go below that of the first token."""
    rows = [
        [name, *(figure(summary[key].get(statistic)) for statistic in STATISTICS)]
        for key, name in LATENCY_NAMES.items()
        if summary.get(key)
    ]
    rows[1:1] = more_rows
    return tag(
        "div",
        table(["run", ""], (setup(summary) | facts(summary)).items()),
        tag("div", table(["latency in ms", *STATISTICS], rows), *_remarks(summary)),
        # The last two keep Jupyter from reading an id between dollars as a formula.
        class_="summary tex2jax_ignore mathjax_ignore",
        style="display: flex; flex-wrap: wrap; gap: 0 3em; align-items: flex-start",
    )


def summaries_html(summaries: Mapping[str, Mapping[str, Any]]) -> Html:
    """A column for each run."""
    columns = [
        facts(summary)
        | {
            f"{name}, {statistic} in ms": figure(summary[key].get(statistic))
            for key, name in LATENCY_NAMES.items()
            for statistic in ("mean", "p99")
            if summary.get(key)
        }
        for summary in summaries.values()
    ]
    for column in columns:
        column |= {key: column.pop(key)[:12] for key in ("digest", "token digest")}
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    return table(["", *summaries], rows)


def setups_html(setups: Mapping[str, Mapping[str, str]]) -> Html:
    """A column for each run, or one for all if they are alike."""
    first, *others = setups.values()
    columns = setups if any(other != first for other in others) else {"": first}
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = [[label, *(column.get(label, "-") for column in columns.values())] for label in labels]
    return table(["what was simulated", *columns], rows) if rows else Html()


def differences_html(summaries: Mapping[str, Mapping[str, Any]], names: Mapping[str, str]) -> Html:
    """The first run's figures for the keys of `names`, and by how much each other run's differ."""
    first, *others = map(flatten, summaries.values())

    def change(key: str, old: float, new: float | None) -> str:
        if new is None or new == old:
            return "-" if new is None else "same"
        if key.endswith("share"):
            return f"{100 * (new - old):+.1f} points"
        sign = "+" if new > old else "-"
        return f"{sign}{figure(abs(new - old))}" + (f" ({new / old - 1:+,.1%})" if old else "")

    rows = [
        [name, f"{old:.1%}" if key.endswith("share") else figure(old)]
        + [change(key, old, other.get(key)) for other in others]
        for key, name in names.items()
        if (old := first.get(key)) is not None
    ]
    return table(["", *summaries], rows)


def _remarks(summary: Mapping[str, Any]) -> list[Html]:
    remarks = [
        *(f"Expectation not met: {miss}" for miss in summary.get("unmet", ())),
        *(f"Note: {note}" for note in summary.get("notes", ())),
    ]
    return [tag("p", shortened(remark, 500), style="max-width: 32em") for remark in remarks]

"""Summaries as HTML tables, for the report and for Jupyter."""

from collections.abc import Mapping
from typing import Any

from testbed.results.display import figure, shortened
from testbed.results.markup import Html, table, tag
from testbed.results.summary import LATENCY_NAMES, STATISTICS, flatten


def facts(summary: Mapping[str, Any]) -> dict[str, str]:
    flat = flatten(summary)

    def shown(key: str, unit: str = "") -> str:
        return "-" if flat.get(key) is None else f"{figure(flat[key])}{unit}"

    def share(key: str) -> str:
        return "-" if flat.get(key) is None else f"{flat[key]:.1%}"

    outcomes = [f"{figure(count)} {name}" for name, count in summary["outcomes"].items() if count]
    return {
        "requests": shown("requests"),
        "sequences by outcome": ", ".join(outcomes) or "none",
        "simulated time": shown("simulated_s", " s"),
        "steps": shown("steps"),
        "prompt tokens": shown("prompt_tokens"),
        "of them cached": f"{shown('cached_tokens')} ({share('cache_hit_share')})",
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


def summary_html(summary: Mapping[str, Any]) -> Html:
    rows = [
        [name, *(figure(summary[key].get(statistic)) for statistic in STATISTICS)]
        for key, name in LATENCY_NAMES.items()
        if summary.get(key)
    ]
    return tag(
        "div",
        table(["run", ""], facts(summary).items()),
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


def _remarks(summary: Mapping[str, Any]) -> list[Html]:
    remarks = [
        *(f"Expectation not met: {miss}" for miss in summary.get("unmet", ())),
        *(f"Note: {note}" for note in summary.get("notes", ())),
    ]
    return [tag("p", shortened(remark, 500), style="max-width: 32em") for remark in remarks]

"""Where two runs part."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from testbed.results.run import Run
from testbed.results.summary import flatten

_SEQUENCE = ["id", "submission", "sample"]
_FATE = ["outcome", "arrival_ms", "first_token_ms", "finish_ms", "prompt_tokens", "cached_tokens"]


def differences(a: Run, b: Run) -> list[str]:
    """The first step, token and sequence that differ. Empty if the runs are the same."""
    pairs = a.requests.merge(
        b.requests, "outer", on=_SEQUENCE, suffixes=("_a", "_b"), indicator="side"
    )
    arrival = pairs["arrival_ms_a"].fillna(pairs["arrival_ms_b"])
    pairs = pairs.iloc[np.argsort(arrival.to_numpy(), kind="stable")]
    step, token, fate = _first_step(a.steps, b.steps), _first_token(pairs, a), _first_fate(pairs)
    digests = [
        f"{key}: {a.summary[key]} and {b.summary[key]}"
        for key in ("digest", "token_digest")
        if a.summary[key] != b.summary[key]
    ]
    if not (step or token or fate or digests):
        return []
    found = [step or "steps: the same", token or "tokens: the same", *filter(None, [fate])]
    return [*found, *digests]


def settings(run: Run) -> dict[str, Any]:
    """A run's scenario by the dotted keys that `--set` takes."""
    return flatten(_indexed(run.scenario))


def scenario_differences(a: Run, b: Run) -> Iterator[str]:
    first, second = settings(a), settings(b)
    for key in first | second:
        if first.get(key) != second.get(key):
            yield f"{key}: {first.get(key, 'unset')!s:.100} and {second.get(key, 'unset')!s:.100}"


def _indexed(data: Any) -> Any:
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = dict(enumerate(data))
    return {key: _indexed(item) for key, item in data.items()} if isinstance(data, dict) else data


def _first_step(a: pd.DataFrame, b: pd.DataFrame) -> str | None:
    shared = min(len(a), len(b))
    columns = [name for name in a.columns if name in b.columns]
    unequal = {name: a[name].to_numpy()[:shared] != b[name].to_numpy()[:shared] for name in columns}
    rows = np.flatnonzero(np.logical_or.reduce(list(unequal.values())))
    if len(rows):
        row = rows[0]
        changes = [
            "the sampled tokens differ"
            if name == "token_hash"
            else f"{name} is {a[name].iloc[row]} and {b[name].iloc[row]}"
            for name in columns
            if unequal[name][row]
        ]
        return f"first different step: {_step_name(a, row)}: {'; '.join(changes)}"
    if len(a) == len(b):
        return None
    longer, which = (a, "first") if len(a) > len(b) else (b, "second")
    return f"first different step: {_step_name(longer, shared)}: only the {which} run has it"


def _step_name(steps: pd.DataFrame, row: int) -> str:
    replica = f" of replica {steps['replica'].iloc[row]}" if steps["replica"].any() else ""
    return f"step {steps['step'].iloc[row]}{replica}, at {steps['time_ms'].iloc[row]:.3f} ms"


def _sequence_name(row: Any) -> str:
    again = f", submission {row.submission}" if row.submission else ""
    return f"request {row.id!r}{again}, sample {row.sample}"


def _first_token(pairs: pd.DataFrame, run: Run) -> str | None:
    """The earliest token in time, taking each sequence to gain a token a step."""
    ends = (run.steps["time_ms"] + run.steps["duration_ms"]).to_numpy()
    ends_by_replica = {
        key: ends[rows] for key, rows in run.steps.groupby("replica").indices.items()
    }
    first: tuple[float, str] | None = None
    for row in pairs[pairs["side"] == "both"].itertuples():
        a, b = row.tokens_a, row.tokens_b
        if a.tobytes() == b.tobytes():
            continue
        shared = min(len(a), len(b))
        index = int(np.argmax(np.append(a[:shared] != b[:shared], True)))
        times = ends_by_replica.get(row.replica_a, ends[:0])
        step = np.searchsorted(times, row.first_token_ms_a - 1e-7) + index
        when = min(times[step], row.finish_ms_a) if step < len(times) else row.finish_ms_a
        if first is None or when < first[0]:
            shown = [str(tokens[index]) if index < len(tokens) else "none" for tokens in (a, b)]
            first = when, f"{_sequence_name(row)}, token {index}: {' and '.join(shown)}"
    return first and f"first different token: {first[1]}"


def _first_fate(pairs: pd.DataFrame) -> str | None:
    def differ(name: str) -> pd.Series:
        a, b = pairs[f"{name}_a"], pairs[f"{name}_b"]
        return (a != b) & (a.notna() | b.notna())

    unequal = pd.DataFrame({name: differ(name) for name in _FATE})
    rows = np.flatnonzero(unequal.any(axis=1))
    if not len(rows):
        return None
    row: Any = next(pairs.iloc[rows[:1]].itertuples())
    if row.side == "both":
        names = [name for name in _FATE if unequal[name].iloc[rows[0]]]
        change = "; ".join(
            f"{n} is {getattr(row, f'{n}_a')} and {getattr(row, f'{n}_b')}" for n in names
        )
    else:
        change = f"only the {'first' if row.side == 'left_only' else 'second'} run has it"
    return f"first different sequence: {_sequence_name(row)}: {change}"

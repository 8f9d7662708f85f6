"""Says in one sentence why not even the easiest value of a search keeps within its limits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from testbed.results.display import figure
from testbed.results.run import Run
from testbed.results.summary import LATENCIES, completed_latencies

Simulate = Callable[[dict[str, Any]], Run]  # takes overrides

_ALONE = {
    "ttft_ms": "a prompt of {prompt:,} tokens takes {time} ms alone",
    "tpot_ms": "each token after a prompt of {prompt:,} takes {time} ms alone",
    "e2e_ms": "a request of {prompt:,} prompt and {output:,} output tokens takes {time} ms alone",
}


class Miss(NamedTuple):
    key: str
    value: float | None
    limit: float


def why_missed(miss: Miss, run: Run, simulate: Simulate) -> str:
    """The end of a sentence, from its comma on; empty if the run shows no cause."""
    summary, notes = run.summary, run.summary["notes"]
    failures = [note for note in notes if " sequences ended as " in note]
    if miss.key.startswith(("outcomes.", "completed_")) or miss.value is None:
        causes = [note for note in failures if miss.key.rpartition(".")[2] in note] or failures
        return f", because {causes[0]}" if causes else ""
    latency = miss.key.partition(".")[0]
    if latency == "goodput":
        suspects = [(key, limit, np.inf) for key, limit in summary["goodput"]["limits"].items()]
    else:
        suspects = [(latency, miss.limit, miss.value)] if latency in LATENCIES else []
    alone = [_alone(run, key, near, simulate) for key, _, near in suspects]
    for (_, limit, _), (time, words) in zip(suspects, alone, strict=True):
        if time > limit:
            return f", because {words}"
    if causes := [note for note in notes if "left a replica idle" in note] or failures:
        return f", because {causes[0]}"
    if latency in LATENCIES and alone[0][1]:
        return f", because requests still share their steps or wait; {alone[0][1]}"
    return ""


def _alone(run: Run, latency: str, near: float, simulate: Simulate) -> tuple[float, str]:
    """Runs by itself the sequence whose latency is nearest above `near`, or else the slowest."""
    done = completed_latencies(run.requests)
    times = done[latency].dropna().sort_values()
    if times.empty:
        return 0.0, ""
    row = done.loc[times.index[min(int(times.searchsorted(near)), len(times) - 1)]]
    prompt, output = int(row["prompt_tokens"]), int(row["output_tokens"])
    request = {"prompt_len": prompt, "max_tokens": max(output, 1), "ignore_eos": True}
    time = simulate({"workload": {"requests": [request]}, "events": []}).summary[latency]["mean"]
    return time or 0.0, _ALONE[latency].format(prompt=prompt, output=output, time=figure(time))

"""One run, from a validated scenario to its results."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from testbed.build import build
from testbed.core.errors import InvariantError
from testbed.results.expect import unmet
from testbed.results.recorder import Rows, RunRecorder
from testbed.results.run import Run
from testbed.results.summary import FORMAT_VERSION, trace_notes
from testbed.scenario.fields import name_and_args
from testbed.scenario.schema import Scenario
from testbed.scenario.workload import Workload
from testbed.sim.cost.remarks import describe_deployment

# Takes the number of requests, and returns what to call as each of them ends.
Progress = Callable[[int], Callable[[], None]]


def simulate(
    scenario: Scenario,
    backend: str,
    out: str | os.PathLike[str] | None = None,
    *,
    keep_tables: bool = True,
    progress: Progress | None = None,
    trace_failure: bool = True,
) -> Run:
    """Tables stream to `out`. Without it they stay in memory, if `keep_tables` asks for them.

    With `trace_failure`, another engine that fails full checks runs again, to find its lines.
    """
    tables: dict[str, list[Any]] = defaultdict(list)
    kept = {"requests", "steps", "chunks", "transfers"} if keep_tables and out is None else set()
    if scenario.expect and scenario.expect.requests:
        kept.add("requests")
    with ExitStack() as stack:
        folder = None
        if out is not None:
            from testbed.results.folder import RunFolder

            folder = stack.enter_context(RunFolder(out))

        def sink(name: str, rows: Rows) -> None:
            if folder:
                folder.add(name, rows())
            if name in kept:
                # Steps are compact as they are, but other records take far less room in Arrow.
                tables[name].append(rows if name == "steps" else rows())

        started = time.perf_counter()
        workload = Workload(scenario)
        recorder = RunRecorder(
            sink if kept or folder else None,
            progress(workload.total) if progress else None,
            scenario.replicas.count,
        )
        if scenario.checks == "full":
            summary = _checked_replay(scenario, workload, backend, recorder, trace_failure)
        else:
            summary = _replay(scenario, workload, backend, recorder)
        summary["wall_s"] = time.perf_counter() - started
        run = Run(summary, None, scenario, tables)
        summary["unmet"] = unmet(scenario.expect, run) if scenario.expect else []
        if folder is None:
            return run
        folder.commit(scenario, summary)
        return Run(summary, folder.path, scenario)


def _checked_replay(
    scenario: Scenario, workload: Workload, backend: str, recorder: RunRecorder, trace_failure: bool
) -> dict[str, Any]:
    from testbed.checks import full, source_lines, spans

    builtin = scenario.engine.kind == "builtin"
    single: Any = spans.Recording(recorder)
    try:
        summary = _replay(scenario, workload, backend, single)
    except InvariantError as error:
        if trace_failure and not builtin and error.block is not None:
            system = build(scenario, RunRecorder(None), backend)
            error.story += source_lines.block_lines(
                error.block, system, workload.requests(system.model)
            )
        raise
    if builtin and full.is_predictable(scenario):
        unwatched: Any = spans.Recording(RunRecorder(None))
        again = _replay(
            scenario.model_copy(update={"checks": "cheap"}), workload, backend, unwatched
        )
        spans.compare(single, unwatched, [summary, again])
    return summary


def _replay(
    scenario: Scenario, workload: Workload, backend: str, recorder: RunRecorder
) -> dict[str, Any]:
    system = build(scenario, recorder, backend, reacts=workload.reacts)
    totals = dict(system.run(workload.requests(system.model)))
    recorder.finish()

    if not scenario.speculative:
        del totals["speculative"]
    simulated_s = totals.pop("simulated_ns") / 1e9
    goodput = scenario.goodput.model_dump(exclude_none=True) if scenario.goodput else None
    trace = workload.trace_report
    notes = recorder.tally.notes() + (trace_notes(trace) if trace else []) + workload.notes
    if scenario.model.kind == "lengths" and (system.backend != "cpu" or scenario.sampler):
        notes.append("the lengths model has no KV and no logits, so no GPU and no sampler ran")
    deployment, caveats = describe_deployment(scenario, recorder.tally.longest_sequence)
    notes += caveats + recorder.balance.notes(name_and_args(scenario.replicas.router)[0])
    return {
        "format_version": FORMAT_VERSION,
        "backend": system.backend,
        "deployment": deployment,
        "simulated_s": simulated_s,
        **recorder.tally.summary(simulated_s, goodput),
        **totals,
        **({"trace": trace} if trace else {}),
        "token_digest": recorder.digests.token_digest(),
        "digest": recorder.digests.digest(),
        "notes": notes,
    }

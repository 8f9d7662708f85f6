"""Measures which lines of an engine's scheduler and caches a campaign never runs.

    python reports/unreached_lines.py ENGINE [--seeds N] [--functions]

It needs the `coverage` package, and prints a Markdown table of the files that
reports/ENGINE/covered.txt lists. Only lines inside functions count.
"""

import argparse
import importlib.util
import json
import tempfile
from pathlib import Path

from coverage import Coverage

from testbed.testing import fuzz


def measure(engine, seeds, files):
    coverage = Coverage(data_file=None, include=list(map(str, files)), concurrency="greenlet")
    with coverage.collect():
        fuzz(engine=engine, seeds=seeds)
    with tempfile.NamedTemporaryFile("r") as report:
        coverage.json_report(list(map(str, files)), outfile=report.name)
        return {Path(name).resolve(): found for name, found in json.load(report)["files"].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--functions", action="store_true", help="list each one's missed lines")
    arguments = parser.parse_args()
    package = Path(importlib.util.find_spec(arguments.engine).origin).resolve().parent
    names = (Path(__file__).parent / arguments.engine / "covered.txt").read_text().split()
    found = measure(arguments.engine, arguments.seeds, [package / name for name in names])
    print("| File | Lines | Run | In functions never entered | Missed in the others |")
    print("|---|---|---|---|---|")
    details = []
    for name in names:
        ran = unentered = missed = 0
        for function, lines in found[package / name]["functions"].items():
            done, left = lines["executed_lines"], lines["missing_lines"]
            if function:
                ran += len(done)
                missed += len(left) * bool(done)
                unentered += len(left) * (not done)
                details += [f"{name} {function}: {left if done else 'all'}"] * bool(left)
        print(f"| `{name}` | {ran + unentered + missed} | {ran} | {unentered} | {missed} |")
    if arguments.functions:
        print("", *details, sep="\n")


if __name__ == "__main__":
    main()

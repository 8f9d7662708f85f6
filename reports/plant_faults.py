"""Plants one-line faults in a copy of an engine's code, and fuzzes each copy.

    python reports/plant_faults.py ENGINE [FAULT]...

It reads reports/ENGINE/faults.yaml, and prints a Markdown table. It changes no installed file.
"""

import argparse
import importlib.util
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ruamel.yaml import YAML


def faults_of(engine):
    return YAML(typ="safe").load(Path(__file__).parent / engine / "faults.yaml")


def package_of(engine):
    return Path(importlib.util.find_spec(engine).origin).parent


def with_fault(source, fault):
    if source.count(fault["old"]) != 1:
        sys.exit(f"{fault['file']} should have this exactly once:\n{fault['old']}")
    return source.replace(fault["old"], fault["new"])


@contextmanager
def planted(copy, original, fault):
    """`copy` is a tree of links to `original`, of which one becomes a changed file."""
    link, target = copy / fault["file"], original / fault["file"]
    link.unlink()
    link.write_text(with_fault(target.read_text("utf-8"), fault), "utf-8")
    try:
        yield
    finally:
        link.unlink()
        link.symlink_to(target)


def _fuzz_copy(engine, folder, seeds):
    # The copy's own caches are links too, and compiling the engine costs more than most campaigns.
    sys.pycache_prefix, sys.dont_write_bytecode = os.path.join(folder, "bytecode"), False
    sys.path.insert(0, folder)
    from testbed.tools.fuzz.base import Base
    from testbed.tools.fuzz.campaign import Mode, try_seeds

    class WithoutShrinking(Mode):
        def shrinks(self, finding):
            return False

    report = try_seeds(range(seeds), Base.read(None, None, False, engine), mode=WithoutShrinking())
    assert Path(sys.modules[engine].__file__).is_relative_to(folder)
    return report.finding


def fuzz(engine, folder, seeds):
    """The first failure that is no listed finding, or None. Each copy gets a new process."""
    if engine == "sglang":  # its adapter sets this, but the preload may import Triton first
        os.environ.setdefault("TRITON_INTERPRET", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers", "testbed.simulate"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_fuzz_copy, engine, folder, seeds).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("names", nargs="*", metavar="fault")
    parser.add_argument("--seeds", type=int, default=2000)
    arguments = parser.parse_args()
    original, faults = package_of(arguments.engine), faults_of(arguments.engine)
    if unknown := set(arguments.names) - faults.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    print("| Fault | What it does | Caught by | At seed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / arguments.engine
        shutil.copytree(original, copy, copy_function=os.symlink)
        for name in arguments.names or faults:
            with planted(copy, original, faults[name]):
                failure = fuzz(arguments.engine, folder, arguments.seeds)
            caught = f"`{failure.invariant}` | {failure.seed}" if failure else "**missed** |"
            print(f"| `{name}` | {faults[name]['about']} | {caught} |", flush=True)


if __name__ == "__main__":
    main()

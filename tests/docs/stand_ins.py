"""The commands of the manual that a test cannot carry out, and what is checked in their place.

They would install packages, reach the network or start the tests again. `.ci/run` carries out
`make` and `pytest` for real.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def make(arguments):
    """The targets exist. They would make `.venv`."""
    subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, env=real_environment(), check=True)
    venv([".venv"])


def pytest(arguments):
    """The options and paths exist."""
    for path in (each.partition("::")[0] for each in arguments if each.startswith("tests/")):
        assert (ROOT / path).exists(), f"no such tests: {path}"
    command = [sys.executable, "-m", "pytest", "--markers", *arguments]
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)


def pip(arguments):
    """The extras exist."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert arguments[0] == "install", arguments
    for named in re.findall(r"(?:\.|decode-testbed)\[(.*?)\]", " ".join(arguments)):
        assert set(named.split(",")) <= extras.keys(), f"no such extra: {named}"


def venv(arguments):
    """The new environment is the one that the tests run in."""
    if not Path(arguments[-1]).exists():
        Path(arguments[-1]).symlink_to(os.environ["EXAMPLE_ENVIRONMENT"])


def git(arguments):
    """A clone is an empty folder."""
    assert arguments[0] == "clone", arguments
    Path("decode-testbed").mkdir(exist_ok=True)


STAND_INS = {each.__name__: each for each in (make, pytest, pip, venv, git)}


def real_environment():
    return os.environ | {"PATH": os.environ["PATH"].partition(os.pathsep)[2]}


def install(folder):
    """Fill `folder`/bin with the manual's commands, and return the variables that select them."""
    python, here = shlex.quote(sys.executable), shlex.quote(__file__)
    checked = "|".join(f'"-m {name}"' for name in STAND_INS)
    interpreter = (
        f'case "$1 $2" in {checked}) shift; exec {python} {here} "$@";; esac\nexec {python}'
    )
    scripts = {name: f"exec {python} {here} {name}" for name in STAND_INS}
    scripts |= {"python": interpreter, "python3": interpreter}
    # -P, as the installed command does not have the working directory on its path either.
    scripts["testbed"] = f"exec {python} -P -m testbed"
    (folder / "bin").mkdir()
    (folder / "bin/activate").touch()
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{script} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return {
        "EXAMPLE_ENVIRONMENT": str(folder),
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }


if __name__ == "__main__":
    STAND_INS[sys.argv[1]](sys.argv[2:])

"""Reads the manual's pages, and runs one page's examples: `python pages.py PAGE [NEED]...`.

The blocks of a page run in order, in one empty folder and one Python namespace:

- `bash` and `python` blocks must succeed. `stand_ins.py` lists the commands that are only checked.
- `yaml` blocks must parse, and be valid scenarios if they have a `workload`.
- A block that starts with `# file: NAME` is saved under that name, and not run.
- A block that starts with `# needs: gpu`, `data`, `hf`, `peers`, `checkout` or an engine's name
  runs only where that is at hand. For `data` and `checkout`, their files are put in the folder.
- `text`, `json` and `mermaid` blocks are for reading only.
"""

import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("reports/*.md")]
RUNNABLE = {"bash", "python", "yaml"}
FOR_READING = {"text", "json", "mermaid"}
NEEDS = {"gpu", "data", "hf", "peers", "checkout", "vllm", "sglang"}


class Block(NamedTuple):
    line: int
    language: str
    code: str
    file: str | None
    needs: set[str]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            head = re.match(r"((#|//) (file|needs):.*\n)*", token.content)[0]
            marks = dict(re.findall(r"(file|needs): *(.*)", head))
            needs = set(re.findall(r"\w+", marks.get("needs", "")))
            yield Block(
                token.map[0] + 1, token.info.strip(), token.content, marks.get("file"), needs
            )


def links(page):
    for token in tokens(page):
        for child in token.children or ():
            if target := child.attrs.get("href") or child.attrs.get("src"):
                yield target


def anchors(page):
    """The names that GitHub gives to the headings."""
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, x in enumerate(parsed) if x.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def run_page(page, at_hand):
    sys.path[0] = ""  # as in a user's own session
    namespace = vars(sys.modules.setdefault("example", types.ModuleType("example")))
    for block in blocks(page):
        if block.needs <= at_hand and (block.file or block.language in RUNNABLE):
            print(f"--- {page.name}:{block.line}", flush=True)
            provide(block.needs)
            run_block(page, block, namespace)


def run_block(page, block, namespace):
    if block.file:
        path = Path(block.file)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Data files, such as CSV, have no comments.
        keeps_mark = block.language in RUNNABLE
        path.write_text(block.code if keeps_mark else block.code.partition("\n")[2], "utf-8")
    if block.language == "yaml":
        check_yaml(block.code)
    elif block.language == "python":
        code = compile("\n" * block.line + block.code, str(page), "exec")
        if not block.file:
            exec(code, namespace)
    elif block.language == "bash" and not block.file:
        status = subprocess.run(["bash", "-euo", "pipefail", "-c", block.code]).returncode
        if status:
            sys.exit(f"{page}:{block.line}: exit status {status} from\n{block.code}")


def check_yaml(text):
    from testbed.scenario.read import read_scenario
    from testbed.scenario.yaml_io import parse_yaml

    if "workload" in parse_yaml(text, "the example").data:
        example = Path(".example.yaml")
        example.write_text(text, "utf-8")
        read_scenario(example, allow_plugins=True)
        example.unlink()


def provide(needs):
    if "data" in needs:
        data = Path(os.environ["TESTBED_DATA"])
        for source in (*data.iterdir(), *data.glob("traces/*")):
            if not Path(source.name).exists():
                Path(source.name).symlink_to(source)
    if "checkout" in needs:
        for name in ("reports", "scenarios"):
            shutil.copytree(ROOT / name, name, dirs_exist_ok=True)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), set(sys.argv[2:]))

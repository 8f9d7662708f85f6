"""Every example of the manual runs, and every link in it leads somewhere."""

import importlib.util
import os
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import pages, stand_ins

every_page = pytest.mark.parametrize(
    "page", pages.PAGES, ids=lambda page: page.relative_to(pages.ROOT).as_posix()
)


def examples():
    """A page with blocks for the GPU has a second run, with those blocks."""
    for page in pages.PAGES:
        name, blocks = page.relative_to(pages.ROOT).as_posix(), list(pages.blocks(page))
        if any(block.language in pages.RUNNABLE for block in blocks):
            yield pytest.param(page, set(), id=name)
        if any("gpu" in block.needs for block in blocks):
            yield pytest.param(page, {"gpu"}, id=f"{name}-gpu", marks=pytest.mark.gpu)


@pytest.fixture
def run_page(tmp_path):
    (tmp_path / "work").mkdir()
    environment = os.environ | stand_ins.install(tmp_path) | {"MPLBACKEND": "agg"}
    environment.pop("NUMBA_ENABLE_CUDASIM", None)  # readers have no simulator

    def run(page, at_hand=()):
        return subprocess.run(
            [sys.executable, pages.__file__, page, *at_hand],
            cwd=tmp_path / "work",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )

    return run


@pytest.mark.parametrize(("page", "hardware"), list(examples()))
def test_the_examples_run(page, hardware, run_page):
    found = {
        "checkout": True,
        "data": "TESTBED_DATA" in os.environ,
        "hf": importlib.util.find_spec("transformers"),
        "peers": importlib.util.find_spec("flashinfer") and importlib.util.find_spec("vllm"),
        "vllm": importlib.util.find_spec("vllm"),
        "sglang": importlib.util.find_spec("sglang"),
    }
    result = run_page(page, [*hardware, *filter(found.get, found)])
    if result.returncode:
        pytest.fail(result.stdout[-4000:], pytrace=False)


@pytest.mark.parametrize(
    ("example", "complaint"),
    [
        ("```bash\nfalse | cat\ntrue\n```", "exit status 1"),
        ("```python\nx = 1\n```\n```python\nassert x == 2\n```", "AssertionError"),
        ("```yaml\nworkload: {strems: []}\n```", "strems"),
        ("```bash\npython -m pip install '.[cupi]'\n```", "no such extra"),
        ("```bash\nmake demi\n```", "demi"),
    ],
    ids=["bash", "python", "yaml", "pip", "make"],
)
def test_a_wrong_example_fails(example, complaint, run_page, tmp_path):
    (tmp_path / "page.md").write_text(example + "\n")
    result = run_page(tmp_path / "page.md")
    assert result.returncode != 0
    assert complaint in result.stdout


@every_page
def test_no_block_escapes_the_tests(page):
    for block in pages.blocks(page):
        place = f"{page.name}:{block.line}"
        assert block.file or block.language in pages.RUNNABLE | pages.FOR_READING, place
        assert block.needs <= pages.NEEDS, place


@every_page
def test_links_lead_somewhere(page):
    for link in map(urlsplit, pages.links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            if link.fragment and target.suffix == ".md":
                assert unquote(link.fragment) in pages.anchors(target), link.geturl()


def test_the_readme_lists_every_page():
    linked = {urlsplit(link).path for link in pages.links(pages.ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in pages.ROOT.glob("docs/*.md")} <= linked

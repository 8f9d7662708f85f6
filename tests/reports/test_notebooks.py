"""The notebooks in reports/ run: on the public data where it is at hand, and else without."""

import tempfile
from pathlib import Path

import pytest

nbclient, nbformat, jupyter, _ = (
    pytest.importorskip(name) for name in ("nbclient", "nbformat", "jupyter_client", "ipykernel")
)

REPORTS = Path(__file__).parents[2] / "reports"


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_answer(path, monkeypatch):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    saved_pictures = pictures(notebook)
    with tempfile.TemporaryDirectory() as sockets:  # tmp_path may be too long for a socket's name
        monkeypatch.setenv("IPYTHONDIR", sockets)
        # No kernel of the user's own may stand in for this environment's.
        kernel = jupyter.AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        kernel.kernel_spec_manager.kernel_dirs = []
        resources = {"metadata": {"path": REPORTS}}
        client = nbclient.NotebookClient(notebook, kernel, timeout=600, resources=resources)
        client.execute(cleanup_kc=True)
    assert pictures(notebook) == saved_pictures > 0
    # With the lowest versions, a figure can be shown one cell late, beside the answer.
    answer = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert any(map(str.isdigit, answer))
    assert "nan" not in answer.split()
    assert path.stat().st_size < 400_000

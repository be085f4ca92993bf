"""Each notebook survives being used as people use notebooks."""

import copy

import nbclient
import nbformat
import pytest

from scripts.sources import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/*/*.py")), ids=lambda p: p.stem)
def test_every_cell_runs_twice_and_again_after_the_whole_notebook(
    html, tmp_path, monkeypatch, script
):
    if script.parent.name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    notebook = nbformat.read(next(html.glob(f"_downloads/*/{script.stem}.ipynb")), as_version=4)
    # The cell that installs has no tag. test_downloads.py runs it.
    code = [cell for cell in notebook.cells if "tags" in cell.metadata]
    order = [cell for cell in code for _ in range(2)] + code[::-1]
    notebook.cells = [copy.deepcopy(cell) for cell in order]
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)

"""Each notebook survives being used as people use notebooks."""

import copy
import re

import nbclient
import nbformat
import pytest
from sampling import sampled

from scripts.sources import ROOT
from sphinxext import cells
from sphinxext.builds import fresh_builds
from sphinxext.pages import missing_tool

pytestmark = pytest.mark.slow

SCRIPTS = sorted(ROOT.glob("tutorials/*/*.py"))
WITH_PYTHON = [script for script in SCRIPTS if any(cell.shown for cell in cells.read(script))]
REPLAYS = sampled(WITH_PYTHON, "first_operator", "triton_rms_norm", name=lambda path: path.stem)


def read(html, script):
    notebook = nbformat.read(next(html.glob(f"_downloads/*/{script.stem}.ipynb")), as_version=4)
    # The cell that installs has no tag. test_downloads.py runs it.
    return notebook, [cell for cell in notebook.cells if "tags" in cell.metadata]


@pytest.mark.parametrize("script", sorted({*SCRIPTS} - {*WITH_PYTHON}), ids=lambda p: p.stem)
def test_a_notebook_of_terminal_steps_holds_what_the_build_ran(html, script):
    """These have only one order, and the site's build has run them in it."""
    ran = [cell.source for cell in cells.read(script) if cell.kind != "text"]
    _, code = read(html, script)
    assert [re.sub(r"\A# @title .*\n", "", cell.source) for cell in code] == ran


@pytest.mark.parametrize("script", REPLAYS, ids=lambda p: p.stem)
def test_every_cell_runs_twice_and_again_after_the_whole_notebook(
    html, tmp_path, monkeypatch, script
):
    if missing := missing_tool(script):
        pytest.skip(f"{missing} is not installed")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", fresh_builds(tmp_path / "builds"))
    notebook, code = read(html, script)
    # A terminal's steps change its folder, as a person's would, so they have one order.
    again = [cell for cell in code if not re.search(r"\bterminal\b", cell.source)]
    order = [cell for cell in code for _ in range(2 if cell in again else 1)] + again[::-1]
    notebook.cells = [copy.deepcopy(cell) for cell in order]
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)

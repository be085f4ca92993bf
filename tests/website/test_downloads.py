"""The scripts and notebooks, as a reader downloads them."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest

from scripts.sources import ROOT
from sphinxext.native import excerpt

pytestmark = pytest.mark.slow

TUTORIALS = sorted(ROOT.glob("tutorials/*/*.py"))


def download(html, name):
    return next(html.glob(f"_downloads/*/{name}"))


@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.stem)
def test_the_notebook_has_the_scripts_code_and_the_native_code(html, script):
    text = script.read_text()
    assert download(html, script.name).read_text() == text
    cells = json.loads(download(html, f"{script.stem}.ipynb").read_text())["cells"]
    code, prose = (
        "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == kind)
        for kind in ("code", "markdown")
    )
    assert list(map(ast.dump, ast.parse(code).body)) == list(
        map(ast.dump, ast.parse(text).body[1:])
    )
    for arguments in re.findall(r"\.\. native:: (.*)", text):
        assert excerpt(*arguments.split()) in prose
    assert "native::" not in prose
    assert ":doc:" not in prose


@pytest.mark.parametrize("name", ["first_operator", "first_cpp_operator"])
def test_a_notebook_runs(html, tmp_path, name):
    notebook = nbformat.read(download(html, f"{name}.ipynb"), as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def run_alone(script, folder):
    bare = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", ""), "MPLBACKEND": "Agg"}
    command = [sys.executable, shutil.copy(script, folder)]
    return subprocess.run(command, cwd=folder, env=bare, capture_output=True, text=True)


def test_a_script_runs_alone_and_finds_the_templates_sources(html, tmp_path):
    result = run_alone(download(html, "cuda_kernel.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    assert "ran on the CPU, emulated" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["cuda_kernel.py"]


def test_a_script_says_what_to_install(html, tmp_path):
    (tmp_path / "extension_cpp.py").write_text("raise ModuleNotFoundError(name='extension_cpp')")
    result = run_alone(download(html, "fast_cpu_kernel.py"), tmp_path)
    assert result.returncode == 1
    assert "pip install ./extension_cpp" in result.stderr
    assert "Traceback" not in result.stderr

"""The scripts, the notebooks, the wheel and the source archive, as a reader downloads them."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import urldefrag

import nbclient
import nbformat
import pytest
import torch
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from sampling import sampled

from scripts.sources import ROOT
from sphinxext.native import excerpt
from sphinxext.site import install, notebooks
from sphinxext.site.addresses import find_addresses
from sphinxext.site.downloads import FILES, SOURCE_FOLDER

pytestmark = pytest.mark.slow

each_tutorial = pytest.mark.parametrize(
    "script", sorted(ROOT.glob("tutorials/*/*.py")), ids=lambda path: path.stem
)
RAW_RST = r"\.\. [\w-]+::|:(doc|ref|term|source|get):`"


def download(html, name):
    return next(html.glob(f"_downloads/*/{name}"))


def statements(code):
    return list(map(ast.dump, ast.parse(code).body))


def excerpts(script):
    return [excerpt(*words.split()) for words in re.findall(r"native:: (.*)", script.read_text())]


@each_tutorial
def test_the_script_has_the_tutorials_code_and_the_native_code(html, script):
    text = download(html, script.name).read_text()
    assert statements(text)[1:] == statements(script.read_text())[1:]
    assert "pip install" in ast.get_docstring(ast.parse(text))
    assert not re.search(RAW_RST.replace(r"[\w-]+", "native"), text)
    comments = "".join(re.sub(r"^#", "", text, flags=re.M).split())
    for code in excerpts(script):
        assert "".join(code.split()) in comments
    with zipfile.ZipFile(download(html, f"{script.stem}.zip")) as archive:
        assert archive.read(script.name).decode() == text


@each_tutorial
def test_the_notebook_has_them_too_with_links_and_tables(html, script):
    path = download(html, f"{script.stem}.ipynb")
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if "tags" in cell.metadata)
    assert statements(code) == statements(script.read_text())[1:]

    prose = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert not re.search(rf"{RAW_RST}|^=== ", prose, re.M)
    for code in excerpts(script):
        assert "".join(code.split()) in "".join(prose.split())
    rendered = MarkdownIt().enable("table").render(prose)
    page = (html / "course" / script.parent.name / f"{script.stem}.html").read_text()
    assert rendered.count("<table") == page.count("<table")

    site, links = find_addresses()["site"], re.findall(r'href="([^"]+)"', rendered)
    assert all(link.startswith("http") for link in links)  # or it is dead in a downloaded file
    if not site:
        site = "https://site.invalid/"
        body = str(BeautifulSoup(page, "html.parser").article)
        made = notebooks.make(
            f"course/{script.parent.name}/{script.stem}", body, {"site": site, "repository": ""}
        )
        prose = "\n\n".join(cell.source for cell in made.cells if cell.cell_type == "markdown")
        links = re.findall(r'href="([^"]+)"', MarkdownIt().enable("table").render(prose))
    ours = [urldefrag(link.removeprefix(site)) for link in links if link.startswith(site)]
    assert ours
    for address, anchor in ours:
        assert (html / address).is_file()
        assert not anchor or f'id="{anchor}"' in (html / address).read_text()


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


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only git knows the project's files")
def test_the_source_archive_is_the_project(html):
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    files = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    with tarfile.open(html / "_downloads" / FILES["source"]) as archive:
        packed = {name.removeprefix(f"{SOURCE_FOLDER}/") for name in archive.getnames()}
    tracked = subprocess.check_output(command[:3], cwd=ROOT, text=True).splitlines()
    assert set(filter(lambda name: (ROOT / name).exists(), tracked)) <= packed
    assert packed <= {*files, "PKG-INFO"}


@pytest.mark.parametrize(
    "template", sampled(["extension_triton", "extension_cpp"], "extension_triton")
)
def test_a_notebooks_first_cell_installs_from_the_site(origin, tmp_path, monkeypatch, template):
    if template == "extension_triton":
        pytest.importorskip("triton", reason="this torch comes without Triton")
    # An environment that has torch and Jupyter, but nothing of ours.
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages, borrowed = next(venv.glob("lib/*/site-packages")), tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not re.search("opwright|extension_", entry.name):
            (borrowed / entry.name).symlink_to(entry)
    (packages / "borrowed.pth").write_text(str(borrowed))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    needs = ["torch", "opwright", "derivatives.py", template]
    first = install.notebook_cell(needs, {"repository": "", "site": origin})
    use = f"""import derivatives, {template}, opwright, torch
print({template}.ops.mymuladd(torch.ones(1), torch.ones(1), 2.0).item())
print(derivatives.__file__, {template}.__file__, opwright.template_path("aten"), sep="\\n")"""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [first, use])))
    client = nbclient.NotebookClient(notebook, timeout=600)
    client.create_kernel_manager().kernel_spec.argv[0] = str(venv / "bin/python")
    monkeypatch.setenv("USE_CUDA", "0")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("DEBUG", "1")  # which compiles sooner
    client.execute(cwd=tmp_path)

    result, *paths = "".join(out.text for out in notebook.cells[1].outputs).splitlines()
    assert result == "3.0"
    assert [Path(path).is_relative_to(tmp_path) for path in paths] == [True] * 3


def test_llms_txt_lists_a_plain_copy_of_every_page(html):
    site = find_addresses()["site"]
    listed = re.findall(
        rf"^- \[.+\]\({re.escape(site)}(.+)\)$", (html / "llms.txt").read_text(), re.M
    )
    pages = [*html.glob("docs/*.html"), *html.glob("course/**/*.html"), html / "index.html"]
    assert sorted(html / name for name in listed) == sorted(p.with_suffix(".md") for p in pages)
    text = (html / "course/python/autograd.md").read_text()
    assert (
        "```python\nimport hashlib" in text and "Wrong on purpose" in text and "<span" not in text
    )

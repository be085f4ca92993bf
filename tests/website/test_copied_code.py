"""Code that a reader copies from a page runs in a new process, with nothing else from the page.

On every page, sphinxext/rules.py has already checked that such code uses no name which it lacks.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from bs4 import BeautifulSoup
from sampling import sampled

from opwright import audit
from scripts.sources import ROOT
from sphinxext.builds import fresh_builds

pytestmark = pytest.mark.slow

PAGES = {f"course/{p.parent.name}/{p.stem}.html": p for p in sorted(ROOT.glob("tutorials/*/*.py"))}
FINISHED = [page for page, script in PAGES.items() if "# %% finished" in script.read_text()]
# The other pages have files to save and commands to type, which the build has run as shown.
IN_PYTHON = [page for page in FINISHED if re.search("/(start|python|beyond)/", page)]
VARIES = "times as long|no figure"


@pytest.fixture
def run(html, tmp_path):
    def run_blocks(page, selector):
        if "/triton/" in page:
            pytest.importorskip("triton")
        markup = (html / page).read_text()
        blocks = BeautifulSoup(markup, "html.parser").select(selector)
        code = "\n".join(block.text for block in blocks)
        # Named so that scripts/stand_in takes it for the tutorial that it comes from.
        (script := tmp_path / "tutorials" / "copied.py").parent.mkdir()
        script.write_text(code)
        shutil.copy(html / "_downloads/derivatives.py", script.parent)
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")}
        environment["TORCH_EXTENSIONS_DIR"] = fresh_builds(tmp_path / "builds")
        result = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        # It prints what the page shows, random numbers included.
        printed = " ".join(result.stdout.split())
        for cell in re.findall(r"<!--cell \d+-->(.*?)<!--/cell-->", markup, re.S):
            soup = BeautifulSoup(cell, "html.parser")
            for output in soup.select(".sphx-glr-script-out") if soup.select(selector) else ():
                for line in output.text.splitlines():
                    assert " ".join(line.split()) in printed or re.search(VARIES, line), printed
        return code, result.stdout

    return run_blocks


@pytest.mark.parametrize(
    "page", sampled(FINISHED, "course/python/autograd.html", "course/triton/triton_rms_norm.html")
)
def test_the_finished_block_runs_alone(run, page):
    _, output = run(page, ".finished pre")
    assert output.strip()


@pytest.mark.parametrize("page", sampled(IN_PYTHON, "course/python/first_operator.html"))
def test_the_blocks_with_a_copy_button_run_in_order(run, page):
    _, output = run(page, ".highlight-python:not(.no-copy, .literal-block-wrapper *) pre")
    assert output.strip()


def test_the_landing_pages_operator_prints_what_it_says(run):
    code, output = run("index.html", "#opwright > .highlight-python pre")
    assert code.rstrip().endswith(f"  # {output.strip()}")
    exec(code.partition("\nx = ")[0], defined := {})
    report = audit(
        defined["cube_root"], [(torch.randn(4, 3),)], lambda x: x.sign() * x.abs() ** (1 / 3)
    )
    assert report.ok, str(report)


def test_no_output_holds_a_log_line_or_a_path_of_this_machine(html):
    leak = rf"^[DIWE]\d{{4}} \d\d:|\.py:\d+: \w*Warning|{re.escape(str(ROOT))}|site-packages|/tmp/"
    for page in PAGES:
        soup = BeautifulSoup((html / page).read_text(), "html.parser")
        for output in soup.select(".sphx-glr-script-out"):
            assert not re.search(leak, output.text, re.M), page

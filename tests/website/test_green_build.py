"""A green `make html` means something. These tests break a small copy of the site in many ways."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from sampling import sampled

from scripts.sources import ROOT, is_leftover

pytestmark = pytest.mark.slow

PAGE = '''"""
{name}
======

A page that leaves its name in a log, an operator in the registry and a setting changed.

:You will build: Nothing.
:You need: torch
:Read first: Nothing.
"""
# %% finished
import torch

with open({log!r}, "a") as log:
    print({name!r}, file=log)
assert torch.get_default_dtype() == torch.float32
torch.set_default_dtype(torch.float64)
torch.compiler.config.cache_key_tag += {name!r}
torch.library.define("probe::op", "() -> ()")
'''
USES_THE_KERNEL = """
# %%
# .. native:: extension_cpp/csrc/cpu/mymuladd.cpp kernel
import sys

import torch
from extension_cpp import ops

print("a log line".upper(), file=sys.stderr)
a, b = torch.full((3,), 2.0, requires_grad=True), torch.full((3,), 5.0)
result = torch.compile(lambda a: ops.mymuladd(a, b, 1.0))(a)
print("the result is", result[0].item())
assert result.tolist() == [11] * 3, "wrong result"
assert torch.autograd.grad(result, a, b)[0].tolist() == [25] * 3, "wrong gradient"
"""


class Site:
    """The real Makefile, scripts, extension and mymuladd, with two small pages for a course."""

    def __init__(self, folder):
        self.root, self.venv, self.log = (folder / n for n in ("a checkout", "an env", "log"))
        skipped = {"_build", "course", "docs", "extension_aten", "extension_triton"}
        shutil.copytree(
            ROOT,
            self.root,
            ignore=lambda _, names: [
                name
                for name in names
                if (is_leftover(name) and name != ".gitignore")
                or name in skipped
                or Path(_, name, "pyvenv.cfg").exists()
            ],
        )
        # The tool's wheel carries every template, so the other two stay, but are not built.
        for template in ("extension_aten", "extension_triton"):
            shutil.copytree(
                ROOT / template,
                self.root / template,
                ignore=lambda _, n: list(filter(is_leftover, n)),
            )
        self.substitute("scripts/sources.py", "TEMPLATES = .*", 'TEMPLATES = ("extension_cpp",)')
        self.substitute("sphinxext/computed.py", "REPORTS = .*", "REPORTS = ()")
        listed = (self.root / "extension_cpp/src/extension_cpp/ops/__init__.py").read_text()
        for stem in set(re.findall(r"^from \.(\w+) import", listed, re.M)) - {"mymuladd"}:
            for file in self.root.glob(f"extension_cpp/**/*{stem}.*"):
                file.unlink()
            self.substitute(
                "extension_cpp/src/extension_cpp/ops/__init__.py", f".* as {stem}\n", ""
            )

        for part in ("python", "cpp", "triton", "beyond", "ship"):
            shutil.rmtree(self.root / "tutorials" / part)
        for page in self.root.glob("tutorials/start/*.py"):
            page.unlink()
        for name, extra in [("plain", ""), ("kernel", USES_THE_KERNEL)]:
            text = PAGE.format(name=name, log=str(self.log)) + extra
            (self.root / f"tutorials/start/{name}.py").write_text(text)
        self.substitute(
            "conf.py", r"(?s)course = \{.*?\}", 'course = {"start": ["plain", "kernel"]}'
        )
        (self.root / "index.md").write_text("# Probe\n\n```{toctree}\ncourse/index\n```\n")
        (self.root / "tutorials/GALLERY_HEADER.rst").write_text("Course\n======\n")

        # An environment of its own, which borrows the installed packages.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.venv], check=True)
        packages = next(self.venv.glob("lib/*/site-packages"))
        (packages / "zz_borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
        remote = "git remote add origin https://user:secret@github.com/someone/probe.git"
        command = f"git init -q && git add -A && {remote}"
        subprocess.run(command, shell=True, cwd=self.root, check=True)

    def substitute(self, path, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.root / path).read_text(), count=1)
        assert count, f"{pattern} is not in {path}"
        (self.root / path).write_text(text)

    @contextlib.contextmanager
    def edited(self, path, old, new):
        original = (self.root / path).read_text()
        self.substitute(path, re.escape(old), new)
        try:
            yield
        finally:
            (self.root / path).write_text(original)

    def make(self, *arguments):
        """Return whether it passed, its output, and the pages that ran. Two run at a time, so
        those are sorted."""
        self.log.write_text("")
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("MAKE", "TORCHINDUCTOR", "PAGE", "REPOSITORY_URL", "SITE_URL"))
        }
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        result = subprocess.run(
            ["make", "html", f"VENV={self.venv}", *arguments],
            cwd=self.root,
            env=inherited
            | {"USE_CUDA": "0", "PIP_NO_INDEX": "1", "PATH": path, "HOME": str(self.root.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return result.returncode == 0, result.stdout, sorted(self.log.read_text().split())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    passed, output, ran = site.make()
    assert passed, output
    assert ran == ["kernel", "plain"]
    return site


def test_a_page_shows_its_code_its_output_and_what_ran_it(built):
    page = (built.root / "_build/html/course/start/kernel.html").read_text()
    for text in ("mymuladd_cpu", "the result is 11.0", "Run with torch", "USE_CUDA=0 was set"):
        assert text in page
    for text in ("wrong gradient", "A LOG LINE"):
        assert text not in page
    notebook = next(built.root.glob("_build/html/_downloads/*/kernel.ipynb")).read_text()
    for text in ("mymuladd_cpu", "wrong gradient", "https://someone.github.io/probe/source/"):
        assert text in notebook
    assert "secret" not in page + notebook


def test_the_checkout_stays_clean(built):
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=built.root, text=True)
    assert [line for line in status.splitlines() if not line.startswith("A ")] == []


def test_packages_are_reached_by_a_path_without_a_space(built):
    next(built.venv.glob("lib/*/site-packages")).joinpath("probe.py").touch()
    command = [built.venv / "bin/python", "-c", "import probe; print(probe.__file__)"]
    assert " " in str(built.venv)
    assert " " not in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("page", sampled(["plain", ""], "plain"))
def test_nothing_runs_again_unless_asked(built, page):
    passed, output, ran = built.make(f"PAGE={page}")
    assert (passed, ran) == (True, page.split())
    assert "Building extension" not in output


def test_an_unknown_page_is_refused(built):
    passed, output, _ = built.make("PAGE=nonsense")
    assert not passed
    assert "PAGE=nonsense is none of: plain, kernel" in output


def test_a_missing_marker_fails_as_any_warning_does_and_is_not_forgotten(built):
    with built.edited("index.md", "# Probe", "# Probe\n\n```{native} conf.py absent\n```"):
        for _ in range(2):
            passed, output, ran = built.make()
            assert (passed, ran) == (False, [])
            assert "has the marker [absent] 0 times" in output, output


def test_a_page_that_breaks_a_rule_fails_before_it_runs(built):
    with built.edited("tutorials/start/plain.py", "# %% finished", "# %%"):
        passed, output, ran = built.make()
    assert (passed, ran) == (False, [])
    assert "plain.py breaks the rules in docs/writing.md" in output


def test_a_crash_fails_and_so_does_a_wrong_backward_despite_inductors_cache(built):
    with (
        built.edited(
            "tutorials/start/plain.py", "import torch", "import os; os.abort()\nimport torch"
        ),
        built.edited("extension_cpp/src/extension_cpp/ops/mymuladd.py", "grad * b", "grad + b"),
    ):
        passed, output, ran = built.make()
    assert (passed, ran) == (False, ["kernel"])
    assert "tutorials/start/plain.py failed" in output
    assert "AssertionError: wrong gradient" in output


# These two come last, so that no other test pays for building the right sources again.
@pytest.mark.exhaustive
def test_a_wrong_cuda_kernel_fails_without_nvcc_or_a_gpu(built):
    with (
        built.edited("sphinxext/computed.py", "REPORTS = ()", 'REPORTS = ("kernels",)'),
        built.edited("extension_cpp/csrc/cuda/mymuladd.cu", "x * y + c", "x * y - c"),
    ):
        passed, output, _ = built.make()
    assert not passed
    assert "A kernel of extension_cpp is wrong" in output
    assert "emulated" in output


def test_a_wrong_header_fails(built):
    with built.edited(
        "extension_cpp/csrc/cpu/elementwise.h", "lanes.load(y + i)", "lanes.load(x + i)"
    ):
        passed, output, _ = built.make()
    assert not passed
    assert "AssertionError: wrong result" in output
    assert not (built.root / "course/start/kernel.py.uses").exists()  # so it will run again


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("CXX=no-such-compiler", "no C++ compiler"),
        pytest.param(
            "CXX=false",
            "has no OpenMP",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="macOS keeps OpenMP apart"),
        ),
        ("PYTHON=false", "Python 3.11 or later is needed"),
    ],
)
def test_a_missing_tool_gets_one_line(tmp_path, setting, complaint):
    command = ["make", "--no-print-directory", "html", f"VENV={tmp_path / 'venv'}", setting]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("make")]
    assert result.returncode != 0
    assert len(lines) == 1
    assert complaint in lines[0]
    assert not (tmp_path / "venv").exists()

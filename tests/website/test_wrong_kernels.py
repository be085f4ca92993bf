"""The site's gate, on copies of the templates with a kernel that is wrong or has no check."""

import os
import shutil

import pytest

from scripts.sources import ROOT
from sphinxext.template_tests import check

pytestmark = pytest.mark.slow


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    def copy(template, *unwanted):
        leftovers = shutil.ignore_patterns("build", *unwanted)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / template / "src"), prepend=os.pathsep)
        return shutil.copytree(ROOT / template, tmp_path / template, ignore=leftovers)

    return copy


def edit(path, old, new):
    before, found, after = path.read_text().rpartition(old)
    assert found
    path.write_text(before + new + after)


def complaint(project):
    with pytest.raises(SystemExit) as error:
        check(project, project.name, project / "record.json")
    return str(error.value)


IGNORES_ITS_MEAN = """
@torch.library.impl("extension_aten::mynormal.out", "CPU")
def _(mean, std, size, *, generator=None, out):
    return out.resize_(size).normal_(0, std, generator=generator)
"""


def test_an_out_kernel_that_ignores_its_mean(copy_of):
    project = copy_of("extension_aten", "test_mymuladd.py")
    with (project / "src/extension_aten/ops.py").open("a") as file:
        file.write(IGNORES_ITS_MEAN)
    text = complaint(project)
    assert "A kernel of extension_aten is wrong" in text
    assert "test_mynormal.py::test_result" in text


def test_kernels_without_a_test(copy_of, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-vv --durations=0")  # much output after the causes
    project = copy_of("extension_cpp", "test_*")
    test = (ROOT / "extension_cpp/tests/test_mymuladd.py").read_text()
    (project / "tests/test_mymuladd.py").write_text(test.partition("test_audit =")[0])
    # The emulator builds every file that it finds, so leave it only those that are looked at.
    for source in project.glob("csrc/cuda/*.cu"):
        if source.stem not in ("mymuladd", "myadd_out"):
            source.unlink()
    # A CUDA kernel counts whether or not it was built, and so does an overload's.
    edit(project / "csrc/cuda/myadd_out.cu", "m.impl(", 'm.impl("mymul.same", 0); m.impl(')
    assert "registers extension_cpp::mymul.same, which extension_cpp does not" in complaint(project)
    with (project / "src/extension_cpp/ops/mymul.py").open("a") as file:
        file.write('torch.library.define("extension_cpp::mymul.same", "(Tensor a) -> Tensor")\n')
    text = complaint(project)
    assert "A kernel of extension_cpp has no check that can fail" in text
    for kernel in ("rms_norm_backward (CPU)", "myadd_out (CUDA)", "mymul.same (CUDA)"):
        assert f"UNCHECKED extension_cpp::{kernel}" in text
    assert "UNCHECKED extension_cpp::mymuladd" not in text


def test_an_overload_without_an_audit(copy_of):
    project = copy_of("extension_aten")
    edit(project / "tests/test_mynormal.py", "test_audit_of_out =", "no_test =")
    # One check is enough to count as an audit, and is quick.
    edit(project / "tests/support.py", "**options\n", '**options, only="reference"\n')
    assert "audits extension_aten::mynormal.out." in complaint(project)

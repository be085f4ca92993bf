"""A project that an earlier release made still builds and passes its own tests after `opwright add`
and `opwright update`. Each keeps one example, and leaves out the tests that take longest.

`make test` builds one template's project. test_update.py compares the files of all three.
"""

import pytest
from sandbox import ROOT, add, remove, update

pytestmark = pytest.mark.slow

LONG = "asan baseline compil inductor export graph opcheck sm_90 targets threads library"
SHORT = f"not ({' or '.join(LONG.split())})"


def test_cpp(old_project, env, home):
    project = old_project("old-cpp", home / "old-cpp")
    for stem in ("mymul", "myadd_out", "rms_norm"):
        remove(project, stem)
    add(project, "my_gather", "scatter_add")
    env.install("-e", project, DEBUG="1")  # new sources with the old build
    assert env.pytest(project, "tests/test_my_gather.py") > 0
    update(project)
    env.install("-e", project, DEBUG="1")
    assert env.pytest(project, "-k", SHORT) > 100
    plugin = "-p", "opwright.kernels.plugin", "--check-kernels=old_cpp", "--collect-only", "-q"
    listed = env.module("pytest", *plugin, cwd=project, PYTHONPATH=ROOT / "src")
    assert "old_cpp::mymuladd (CUDA): not built" in listed


@pytest.mark.exhaustive
def test_the_second_releases_cpu_kernels_on_todays_headers(second_release, env, home):
    project = home / "second-cpp"
    examples = "--examples", "segment_softmax,rms_norm"  # the first has room for 8 lanes only
    second_release("new", project.name, *examples, "--dir", project).check_returncode()
    update(project)
    env.install("-e", project, DEBUG="1")
    assert env.pytest(project, "-m", "kernel and not emulated") > 20


@pytest.mark.exhaustive
def test_triton(old_project, env, home):
    pytest.importorskip("triton", reason="this torch comes without Triton")
    project = old_project("old-triton", home / "old-triton", "triton")
    update(project)
    env.install("-e", project)
    assert env.pytest(project, "tests/test_mymuladd.py", "-k", SHORT) > 50


@pytest.mark.exhaustive
def test_aten(old_project, env, home):
    project = old_project("old-aten", home / "old-aten", "aten")
    for stem in ("mynormal", "mysquare"):
        remove(project, stem)
    update(project)
    add(project, "my_cube", "mysquare")
    env.install("-e", project, DEBUG="1")
    tests = "tests/test_mymuladd.py", "tests/test_my_cube.py"
    assert env.pytest(project, *tests, "-k", SHORT) > 50

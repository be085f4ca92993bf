"""The Triton and ATen templates: copied plainly, and grown with `opwright add`."""

import re

import pytest
from sandbox import QUICK, add, contents, git_url, new, plain_copy, stems

pytestmark = pytest.mark.slow


def test_a_plain_copy_of_the_triton_template_works_from_a_git_url(env, tmp_path):
    project = plain_copy("triton", tmp_path)
    env.install(git_url(tmp_path) + "#subdirectory=extension_triton")
    assert (env.packages / "extension_triton/py.typed").is_file()
    pytest.importorskip("triton", reason="this torch comes without Triton")
    assert env.pytest(project, "-m", f"kernel and {QUICK}", "tests/test_mymuladd.py") > 0


def test_a_plain_copy_of_the_aten_template_works_from_a_wheel(env, home):
    project = plain_copy("aten", home)
    wheel = env.wheel(project, home / "wheel", DEBUG="1")
    files = contents(wheel)
    assert "extension_aten/py.typed" in files
    assert [name for name in files if ".so" in name] == ["extension_aten/libextension_aten.so"]
    env.install(wheel)
    assert env.pytest(project, "-m", QUICK) > 0


def test_a_copy_of_each_triton_example_passes_its_tests(env, home):
    pytest.importorskip("triton", reason="this torch comes without Triton")
    project = new("my-triton", home / "my-triton", "triton", "none")
    env.install("-e", project)
    assert env.pytest(project) == 1
    names = [f"copy_no{i}" for i, _ in enumerate(stems("triton"))]
    for name, stem in zip(names, stems("triton"), strict=True):
        add(project, name, stem)
    output = env.module("pytest", "-v", "-k", "not float16 and not float64", cwd=project)
    assert set(re.findall(r"^tests/test_(copy\w+)\.py.* PASSED", output, re.M)) == set(names)

"""The Triton and ATen templates: copied, and renamed with their READMEs' steps followed."""

import pytest
from sandbox import QUICK, add_an_operator, contents, git_url, new, plain_copy, remove_the_examples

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


@pytest.mark.parametrize("template", ["triton", "aten"])
def test_the_readme_adds_an_operator_and_removes_the_examples(template, env, home):
    if template == "triton":
        pytest.importorskip("triton", reason="this torch comes without Triton")
    project = new(f"my-{template}", home / f"my-{template}", template)
    test = add_an_operator(project)
    remove_the_examples(project)
    env.install("-e", project)
    output = env.module("pytest", "-v", "-m", QUICK, cwd=project)
    assert [line for line in output.splitlines() if line.startswith(test) and "PASSED" in line]
    assert "mymuladd" not in output

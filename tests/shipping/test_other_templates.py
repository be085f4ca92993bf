"""The Triton and ATen templates: copied plainly, and grown with `opwright add`."""

import os
import re

import pytest
from sampling import sampled
from sandbox import QUICK, ROOT, Environment, add, contents, git_url, new, plain_copy, remove, stems

pytestmark = pytest.mark.slow


def test_a_plain_copy_of_the_triton_template_works_from_a_git_url(env, tmp_path):
    project = plain_copy("triton", tmp_path)
    env.install(git_url(tmp_path) + "#subdirectory=extension_triton")
    assert (env.packages / "extension_triton/py.typed").is_file()
    pytest.importorskip("triton", reason="this torch comes without Triton")
    assert env.pytest(project, "-m", f"kernel and {QUICK}", "tests/test_mymuladd.py") > 0


@pytest.mark.parametrize("examples", sampled(["none", "all"], "none"))
def test_a_plain_copy_of_the_aten_template_works_from_a_wheel(examples, home):
    env, project = Environment(home / examples / "env"), plain_copy("aten", home / examples)
    if examples == "none":  # each takes 20 seconds to compile, and `make html` has tested them
        for stem in stems("aten"):
            remove(project, stem)
    wheel = env.wheel(project, home / examples / "wheel", DEBUG="1")
    files = contents(wheel)
    assert "extension_aten/py.typed" in files
    assert [name for name in files if ".so" in name] == ["extension_aten/libextension_aten.so"]
    env.install(wheel)
    assert env.pytest(project, "-m", QUICK) > 0


@pytest.mark.parametrize(
    "copied",
    [["rms_norm"], pytest.param(stems("triton"), marks=pytest.mark.exhaustive)],
    ids=" ".join,
)
def test_copies_of_the_triton_examples_pass_their_tests(copied, env, tmp_path):
    pytest.importorskip("triton", reason="this torch comes without Triton")
    project = new("my-triton", tmp_path / "my triton", "triton", "none")
    env.install("-e", project)
    assert env.pytest(project) == 1
    names = [f"copy_no{i}" for i, _ in enumerate(copied)]
    for name, stem in zip(names, copied, strict=True):
        add(project, name, stem)
    output = env.module("pytest", "-v", "-k", "not float16 and not float64", cwd=project)
    assert set(re.findall(r"^tests/test_(copy\w+)\.py.* PASSED", output, re.M)) == set(names)


@pytest.mark.parametrize(
    "tests", sampled(["results and float32", "not sm_ and not gfx"], "results and float32")
)
def test_the_attention_pages_sliding_window(tests, env, tmp_path):
    pytest.importorskip("triton", reason="this torch comes without Triton")
    page = (ROOT / "tutorials/triton/attention.py").read_text()
    in_kernel, in_reference = re.findall(r"code-block:: python\n#\n# +(.*)", page)
    project = new("my-window", tmp_path / "window", "triton", "none")
    add(project, "my_attention", "attention")
    for path, before, line in [
        (
            "src/my_window/kernels/my_attention.py",
            "    return tl.where(seen",
            f"        {in_kernel}",
        ),
        ("tests/test_my_attention.py", "    return all_pairs", f"    {in_reference}"),
    ]:
        text = (project / path).read_text()
        assert text.count(before) == 1
        (project / path).write_text(text.replace(before, f"{line}\n{before}"))
    sources = os.pathsep.join(map(str, [project / "src", ROOT / "src"]))
    assert env.pytest(project, "-k", tests, PYTHONPATH=sources) >= 2

"""`opwright new`: what it writes, and what it refuses. Nothing is compiled here."""

import ast
import datetime
import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
import yaml
from sandbox import ROOT, git_url, new, plain_copy, stems

from opwright.cli import main
from opwright.new import project
from opwright.templates import TEMPLATES

all_templates = pytest.mark.parametrize("template", TEMPLATES)


def files(folder):
    return {p.relative_to(folder): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_by_default_the_cpp_template_goes_to_a_folder_of_that_name(capsys):
    assert main(["new", "my-ops"]) == 0
    source = Path("my-ops/csrc/cpu/mymuladd.cpp").read_text()
    assert "namespace my_ops {" in source
    assert "STABLE_TORCH_LIBRARY_FRAGMENT(my_ops, m)" in source
    assert "MY_OPS_DISPATCH(" in source
    assert re.search(r"cd my-ops\n(.*pip install.*\n)+ +pytest\n", capsys.readouterr().out)


@all_templates
def test_the_new_name_is_everywhere_and_the_old_one_nowhere(template, tmp_path, capsys):
    written = files(new("my-ops", tmp_path / "a b" / "c", template))
    assert len(written) == len(project.read(template))  # the record, in place of the manifest
    for path, text in written.items():
        assert not re.search(r"extension.?(cpp|triton|aten)", f"{path}\n{text}", re.I), path
        assert not re.search(r"(//|#) \[/?[\w-]+\]|<!--", text), f"{path} has one of our markers"
        if path.suffix == ".py":
            ast.parse(text)
    assert tomllib.loads(written[Path("pyproject.toml")])["project"]["name"] in ("my-ops", "my_ops")
    assert written[Path("README.md")].startswith("# my_ops\n")
    assert {Path("src/my_ops/py.typed"), Path(".gitignore"), Path("LICENSE")} <= set(written)
    workflow = yaml.safe_load(written[Path(".github/workflows/ci.yml")])
    command = "pytest" if template == "aten" else "set -o pipefail; pytest | tee pytest.log"
    assert {"run": command} in workflow["jobs"]["test"]["steps"]
    printed = capsys.readouterr().out
    assert f"cd '{tmp_path}/a b/c'" in printed and "pip install" in printed
    assert ("--no-build-isolation" in printed) == (template != "triton")


@all_templates
def test_exactly_what_git_would_keep_is_copied(template, tmp_path, monkeypatch):
    copy = plain_copy(template, tmp_path)
    package = f"src/extension_{template}"
    for name in ("build/a.o", "dist/a.whl", ".venv/a", f"{package}.egg-info/a", ".pytest_cache/a"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).touch()
    for cache in copy.rglob(".*_cache"):  # which ignore themselves, or should
        (cache / ".gitignore").write_text("*")
    git_url(copy)
    monkeypatch.setattr(project, "template_path", lambda _: copy)
    written = files(new(f"extension_{template}", tmp_path / "out", template))
    tracked = subprocess.check_output(["git", "ls-files"], cwd=copy, text=True).splitlines()
    assert set(map(str, written)) == {*tracked, ".opwright.json"} - {"template.toml"}


def named_in(text, template):
    return [stem for stem in stems(template) if re.search(rf"\b{stem}\b", text)]


@all_templates
def test_a_project_with_no_examples_is_small_and_speaks_of_none(template, tmp_path):
    written = files(new("my-ops", tmp_path / "out", template, "none"))
    assert sum(len(text.splitlines()) for text in written.values()) <= 1900
    for path, text in written.items():
        assert named_in(f"{path} {text}", template) == [], path
    assert "## The operators" not in written[Path("README.md")]


@pytest.mark.parametrize(("template", "stem"), [(t, s) for t in TEMPLATES for s in stems(t)])
def test_one_example_comes_with_its_files_and_its_part_of_the_readme(template, stem, tmp_path):
    written = files(new("my-ops", tmp_path / "out", template, stem))
    assert named_in(" ".join(str(p).replace("test_", "") for p in written), template) == [stem]
    assert Path(f"tests/test_{stem}.py") in written
    readme = written[Path("README.md")]
    assert named_in(readme, template) == [stem]
    assert f"|---|\n| `{stem}(" in readme and readme.count("```") % 2 == 0
    assert json.loads(written[Path(".opwright.json")])["examples"] == [stem]


def test_stems_are_separated_by_spaces_or_commas(tmp_path):
    assert main(["new", "my-ops", "--examples", "mymul", "rms_norm", "--dir", "a"]) == 0
    assert main(["new", "my-ops", "--examples", "rms_norm,mymul", "--dir", "b"]) == 0
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert sorted(p.stem for p in Path("a/csrc/cpu").glob("*.cpp")) == ["mymul", "rms_norm"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["attention"], "the cpp template has no example 'attention'. It has .*mymuladd"),
        (["none", "mymul"], "either `all`, or `none`, or the stems"),
        ([""], "either `all`, or `none`, or the stems"),
    ],
)
def test_a_wrong_choice_of_examples_is_refused(given, cause, tmp_path, capsys):
    assert main(["new", "my-ops", "--examples", *given]) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


@all_templates
def test_the_readme_and_the_help_list_every_example(template, capsys):
    readme = project.read(template)[Path("README.md")].decode()
    assert sorted(set(re.findall(r"^\| `(\w+)\(", readme, re.M))) == stems(template)
    with pytest.raises(SystemExit, match="0"):
        main(["add", "--help"])
    assert named_in(capsys.readouterr().out, template) == stems(template)


@all_templates
def test_the_licence_and_the_record_are_the_users(template, tmp_path):
    written = files(new("my-ops", tmp_path / "out", template))
    holders = re.findall(r"Copyright \(c\) (.*)", written[Path("LICENSE")])
    assert holders[0] == f"{datetime.date.today().year} The my_ops authors"
    assert holders[1].endswith("The Opwright contributors, for the code from its template")
    record = json.loads(written[Path(".opwright.json")])
    assert (record["template"], record["package"]) == (template, "my_ops")
    marked = {str(path) for path, text in written.items() if "Support file:" in text[:20]}
    assert set(record["files"]) == marked | {"src/my_ops/__init__.py"}


def test_the_wheel_and_the_command_agree_on_what_a_leftover_is():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(settings["tool"]["hatch"]["build"]["exclude"]) == set(project.LEFTOVERS)


def test_a_name_that_holds_the_old_one_is_put_in_once(tmp_path):
    folder = new("extension-cpp-2", tmp_path / "out")
    assert "namespace extension_cpp_2 {" in (folder / "csrc/checks.h").read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lambda", "a Python keyword"),
        ("None", "a Python keyword"),
        ("template", "a C++ keyword"),
        ("static-cast", "a C++ keyword"),
        ("torch", "a name that PyTorch uses"),
        ("Torch", "a name that PyTorch uses"),
        ("aten", "a name that PyTorch uses"),
        ("c10", "a name that PyTorch uses"),
        ("load_library", "a name that PyTorch uses"),
        ("operator", "a C++ keyword"),
        ("json", "standard library"),
        ("numpy", "a package that the project needs"),
        ("std", "a global name in C or C++"),
        ("gamma", "a global name in C or C++"),
        ("index", "a global name in C or C++"),
        ("size_t", "a global name in C or C++"),
        ("support", "tests/support.py"),
        ("toolchain", "toolchain.py"),
        ("info", "a variable in the template's tests/summary.py"),
        ("3d-ops", "starts with a digit"),
        ("", "empty"),
        ("my ops", "it has ' '"),
        ("my.ops", "it has '.'"),
        ("opé", "it has 'é'"),
        ("../ops", "use --dir"),
        ("_ops", "starts or ends with"),
        ("my--ops", "C++ reserves"),
        ("x" * 65, "longer than"),
    ],
)
def test_a_name_that_cannot_work_is_refused(name, cause, tmp_path, capsys):
    assert main(["new", name]) == 2
    error = capsys.readouterr().err
    assert f"cannot use the name {name!r}" in error and cause in error
    assert not any(tmp_path.iterdir())


def test_the_namespaces_of_built_in_operators_are_refused(capsys):
    for name in ("aten", "prim", "prims", "quantized", "profiler", "inductor", "mkldnn", "c10d"):
        assert any(s.name.startswith(f"{name}::") for s in torch._C._jit_get_all_schemas()), name
        assert main(["new", name]) == 2


def test_nothing_is_overwritten(tmp_path, capsys):
    Path("full").mkdir()
    Path("full/.hidden").write_text("mine")
    Path("file").write_text("mine")
    before = files(tmp_path)
    for name, cause in (("full", "is not empty"), ("file", "is not a folder")):
        assert main(["new", "my-ops", "--dir", name]) == 2
        assert cause in capsys.readouterr().err
    assert main(["new", "my-ops", "--dir", "file/below"]) == 1
    assert "nothing was written" in capsys.readouterr().err
    assert files(tmp_path) == before


def test_the_current_folder_will_do_if_it_is_empty(capsys):
    assert main(["new", "my-ops", "--dir", "."]) == 0
    assert Path("src/my_ops/__init__.py").is_file()
    assert "cd " not in capsys.readouterr().out


@pytest.mark.parametrize(("error", "status"), [(OSError("disk full"), 1), (KeyboardInterrupt, 130)])
@pytest.mark.parametrize("target", ["empty", "empty/new/deep"])
def test_a_failure_half_way_leaves_nothing(error, status, target, tmp_path, monkeypatch):
    Path("empty").mkdir()
    real_open = Path.open

    def failing_open(path, mode="r", *args, **kwargs):
        if "x" in mode and path.name == "conftest.py":
            assert files(tmp_path), "something has been written by now"
            raise error
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing_open)
    assert main(["new", "my-ops", "--dir", target]) == status
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


def test_an_unknown_template_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["new", "my-ops", "--template", "rust"])
    assert re.search("cpp.*triton.*aten", capsys.readouterr().err)

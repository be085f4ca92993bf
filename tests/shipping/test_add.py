"""`opwright add`: what it writes, and what it refuses. Other files here build the copies."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock
from sandbox import add, files, new, plain_copy, stems

from opwright.cli import main
from opwright.new import project
from opwright.templates import TEMPLATES, template_path

all_examples = pytest.mark.parametrize(
    ("template", "stem"), [(template, stem) for template in TEMPLATES for stem in stems(template)]
)


@pytest.fixture
def ops(tmp_path, monkeypatch):
    monkeypatch.chdir(new("my-ops", tmp_path / "my-ops", examples="mymul,rms_norm"))
    return Path.cwd()


def refusal(folder, name, like, capsys):
    before = files(folder)
    assert main(["add", name, "--like", like, "--dir", str(folder)]) == 2
    assert files(folder) == before
    return capsys.readouterr().err


@all_examples
def test_an_example_under_its_own_name_is_what_new_writes(template, stem, tmp_path):
    add(new("my-ops", tmp_path / "later", template, "none"), stem, stem)
    later, first = files(tmp_path / "later"), files(new("my-ops", tmp_path / "1st", template, stem))
    assert later.keys() == first.keys()
    assert {p.name for p in first if later[p] != first[p]} == {"README.md", ".opwright.json"}
    records = [json.loads(written[Path(".opwright.json")]) for written in (later, first)]
    assert records[0]["files"] == records[1]["files"]


@all_examples
def test_a_copy_has_the_new_name_and_all_that_it_includes(template, stem, tmp_path):
    folder = new("my-ops", tmp_path / "out", template, "none")
    add(folder, "fancy_op", stem)
    spellings = rf"(?<!F\.)(?<!product_){stem.replace('_', '_?')}"  # but PyTorch's names stay
    for path, text in project.read_sources(folder, ["csrc", "src", "tests", "app"]).items():
        if "fancy_op" in path.name or path.stem in ("ops", "__init__"):
            assert not re.search(spellings, f"{path} {text.decode()}", re.I), path
        for header in re.findall(r'#include "(.+)"', text.decode()):
            assert (folder / "csrc" / header).is_file(), f"{path} includes {header}"
    assert (folder / "tests/test_fancy_op.py").is_file()


def test_pytorchs_function_of_the_same_name_is_not_renamed(ops):
    add(ops, "my_norm", "rms_norm")
    text = Path("src/my_ops/ops/my_norm.py").read_text()
    assert "def my_norm(" in text and "F.rms_norm(" in text and "F.my_norm" not in text


def test_a_package_whose_name_holds_the_stem_keeps_it(tmp_path):
    add(new("rms-norm-ops", tmp_path / "out", examples="none"), "my_norm", "rms_norm")
    text = (tmp_path / "out/src/rms_norm_ops/ops/my_norm.py").read_text()
    assert "torch.ops.rms_norm_ops.my_norm.default" in text


def test_only_the_index_changes_and_it_stays_in_order(ops, monkeypatch, capsys):
    before = files(ops)
    monkeypatch.chdir("csrc/cpu")  # anywhere in the project will do
    assert main(["add", "pair", "--like", "mymul"]) == 0
    after, index = files(ops), Path("src/my_ops/ops/__init__.py")
    assert [path for path in before if after[path] != before[path]] == [index]
    assert re.findall(rb"from \.(\w+)", after[index]) == [b"mymul", b"pair", b"rms_norm"]
    listed = re.findall(r"^created +(.+)", capsys.readouterr().out, re.M)
    assert set(map(Path, listed)) == after.keys() - before.keys()


def test_commands_that_overlap_lose_nothing(ops):
    names = [f"op_no{number}" for number in range(6)]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: add(ops, name, "mymul"), names))
    index = Path("src/my_ops/ops/__init__.py").read_text()
    assert re.findall(r"from \.(\w+)", index) == ["mymul", *names, "rms_norm"]


def test_it_waits_for_a_build(ops):
    with ThreadPoolExecutor(1) as pool, FileLock("build/lock"):
        adding = pool.submit(add, ops, "pair", "mymul")
        with pytest.raises(TimeoutError):
            adding.result(timeout=1)
    adding.result()


def test_it_copies_the_templates_example_and_not_the_users_edit_of_it(ops):
    Path("csrc/cpu/mymul.cpp").write_text("// mine\n")
    add(ops, "pair", "mymul")
    assert 'm.def("pair(' in Path("csrc/cpu/pair.cpp").read_text()


def test_a_plain_copy_of_a_template_will_do(tmp_path):
    folder = plain_copy("triton", tmp_path)
    before = files(folder)
    add(folder, "my_norm", "rms_norm")
    after = files(folder)
    assert [p.parts[-2:] for p in before if after[p] != before[p]] == [("ops", "__init__.py")]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("My-Op", "lower-case ASCII letters"),
        ("../out", "lower-case ASCII letters"),
        ("", "lower-case ASCII letters"),
        ("add_", "does not end with _"),
        ("x" * 65, "longer than"),
        ("lambda", "a Python keyword"),
        ("switch", "a C++ keyword"),
        ("name", "PyTorch uses that attribute"),
        ("mymul", "csrc/cpu/mymul.cpp exists"),
        ("checks", "csrc/checks.h exists"),
        ("package", "tests/test_package.py exists"),
        ("math", "would hide the system's <math.h>"),
        ("rms_norm_backward", "already has the operator my_ops::rms_norm_backward"),
        ("torch", "torch would mean two things"),
        ("floating", "check_floating would mean two things"),
    ],
)
def test_a_name_that_cannot_work_is_refused(name, cause, ops, capsys):
    error = refusal(ops, name, "rms_norm", capsys)
    assert f"cannot use the name {name!r}" in error and cause in error


def test_an_unknown_example_lists_the_known_ones(ops, capsys):
    assert f"no example 'attention'. It has {', '.join(stems('cpp'))}." in refusal(
        ops, "my_op", "attention", capsys
    )


def test_a_folder_that_is_no_project_is_refused(tmp_path, capsys):
    assert "is not in a project made by `opwright new`" in refusal(tmp_path, "a", "mymul", capsys)
    assert "is not a folder" in refusal(tmp_path / "typo", "a", "mymul", capsys)


def test_the_template_itself_is_refused(tmp_path, monkeypatch, capsys):
    copy = plain_copy("triton", tmp_path)
    monkeypatch.setattr(
        "opwright.new.command.template_path", lambda t: copy if t == "triton" else template_path(t)
    )
    assert "is Opwright's own template" in refusal(copy, "my_op", "mymuladd", capsys)


def test_a_missing_index_is_named(ops, capsys):
    Path("src/my_ops/ops/__init__.py").unlink()
    assert "ops/__init__.py is missing" in refusal(ops, "my_op", "mymul", capsys)


def test_an_edited_support_file_is_kept_if_it_has_what_the_copy_needs(ops, capsys):
    checks = Path("csrc/checks.h")
    checks.write_text(edited := checks.read_text() + "// mine\n")
    add(ops, "pair", "mymul")
    assert checks.read_text() == edited and "kept      csrc/checks.h" in capsys.readouterr().out
    checks.write_text(edited.replace("check_like", "check_same"))
    assert "needs check_like from csrc/checks.h" in refusal(ops, "other", "mymul", capsys)


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_old_project_gets_newer_sources_but_keeps_its_build(template, old_project, tmp_path):
    folder = old_project("my-ops", tmp_path / "old", template)
    before, today = files(folder), files(new("my-ops", tmp_path / "new", template))
    add(folder, "my_op", "mymuladd")
    after = files(folder)
    changed = {p for p in before if after[p] != before[p] and "ops" not in (p.stem, p.parent.name)}
    assert changed and all(p.parts[0] in ("csrc", "src") and after[p] == today[p] for p in changed)
    assert after[Path("tests/support.py")] == today[Path("tests/support.py")]

"""`opwright update`: what it replaces, and what it keeps. Nothing is compiled here."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from sandbox import files, new, plain_copy, update

import opwright
from opwright.cli import main
from opwright.new import project, record
from opwright.new.manifest import Template
from opwright.templates import TEMPLATES

all_templates = pytest.mark.parametrize("template", TEMPLATES)
CHECKS, LAYOUT = Path("csrc/checks.h"), Path("csrc/layout.h")


def append(path, text):
    path.write_bytes(path.read_bytes() + text.encode())


@pytest.fixture
def ops(tmp_path, monkeypatch):
    monkeypatch.chdir(new("my-ops", tmp_path / "my-ops", examples="mymul"))
    return Path.cwd()


@pytest.fixture
def later(ops, tmp_path, monkeypatch):
    """The template of a later Opwright than made `ops`, for the test to change."""
    copy = plain_copy("cpp", tmp_path / "later")
    monkeypatch.setattr(project, "template_path", lambda _: copy)
    return copy


@all_templates
@pytest.mark.parametrize("examples", ["all", "none"])
def test_a_new_project_is_current(template, examples, tmp_path, capsys):
    before = files(new("my-ops", tmp_path / "out", template, examples))
    update(tmp_path / "out")
    assert capsys.readouterr().out.endswith("All support files are current.\n")
    assert files(tmp_path / "out") == before


def test_only_a_support_file_is_replaced_and_again_each_time(ops, later, capsys):
    before = files(ops)
    for fix in ("// one\n", "// two\n"):
        for name in (CHECKS, "csrc/cpu/mymul.cpp", "README.md", "pyproject.toml"):
            append(later / name, fix)
        update(ops)
        assert "replaced  csrc/checks.h" in capsys.readouterr().out
    after = files(ops)
    assert {path for path in after if after[path] != before[path]} == {CHECKS, record.PATH}
    assert after[CHECKS] == before[CHECKS] + b"// one\n// two\n"


@pytest.mark.parametrize("edit", ["// mine\n", "\n", "// [todo]\n", "// no newline"])
def test_an_edited_file_is_kept_and_the_difference_is_a_patch(edit, ops, later, capsys):
    original = CHECKS.read_bytes()
    append(CHECKS, edit)
    append(later / CHECKS, "// fixed\n")
    append(later / LAYOUT, "// fixed\n")
    capsys.readouterr()
    for _ in range(2):  # having been shown, the edit is still an edit
        update(ops)
        output = capsys.readouterr().out
        assert CHECKS.read_bytes() == original + edit.encode()
        assert "kept      csrc/checks.h, which you have edited" in output
    assert LAYOUT.read_text().endswith("// fixed\n")
    subprocess.run(["git", "apply", "-"], input=output.encode(), check=True)
    assert CHECKS.read_bytes() == original + b"// fixed\n"


def test_line_ends_and_permissions_are_no_edit_and_stay(ops, later):
    CHECKS.write_bytes(before := CHECKS.read_bytes().replace(b"\n", b"\r\n"))
    CHECKS.chmod(0o640)
    append(later / CHECKS, "// fixed\n")
    update(ops)
    assert CHECKS.read_bytes() == before + b"// fixed\r\n"
    assert CHECKS.stat().st_mode & 0o777 == 0o640


def test_nothing_is_written_through_a_link(ops, later, tmp_path):
    shared = CHECKS.rename(tmp_path / "shared.h")
    CHECKS.symlink_to(shared)
    append(later / CHECKS, "// fixed\n")
    update(ops)
    assert CHECKS.is_symlink() and "// fixed" not in shared.read_text()


def test_nor_through_a_linked_folder(ops, later, tmp_path, capsys):
    shared = Path("csrc/cuda").rename(tmp_path / "shared")
    Path("csrc/cuda").symlink_to(shared)
    (shared / "pack.cuh").unlink()  # which another header there includes
    for name in (CHECKS, "csrc/cuda/platform.cuh"):
        append(later / name, "// fixed\n")
    before = files(shared)
    update(ops)
    output = capsys.readouterr().out
    for name in ("platform", "pack"):
        assert f"left      csrc/cuda/{name}.cuh, which is behind a link" in output
    assert CHECKS.read_text().endswith("// fixed\n")

    ours = files(ops)
    assert main(["add", "mine", "--like", "scatter_add"]) == 2
    assert "a link leads csrc/cuda/mine.cu out of the project" in capsys.readouterr().err
    assert files(shared) == before and files(ops) == ours


@pytest.mark.parametrize("command", [["update"], ["add", "mine", "--like", "mymul"]])
def test_an_older_opwright_changes_nothing(
    ops, later, monkeypatch, capsys, second_release, command
):
    append(later / CHECKS, "// fixed\n")
    with monkeypatch.context() as patch:
        for module in ("record", "adding", "updating"):
            patch.setattr(f"opwright.new.{module}.__version__", "0.10.0")
        assert main(["add", "theirs", "--like", "mymul"]) == 0
    before = files(ops)
    assert main(command) == 2
    assert "support files of Opwright 0.10.0, but this is" in capsys.readouterr().err
    assert "needs a newer Opwright" in second_release(*command).stderr
    assert files(ops) == before and CHECKS.read_text().endswith("// fixed\n")


# `add` and `update` tell from the version alone whose support files are newer.
SUPPORT_FILES = {"0.2.6": "1a906b79aef40938"}


def test_the_version_changes_whenever_a_support_file_does():
    support = [sorted(Template(name).support.items()) for name in TEMPLATES]
    digest = hashlib.sha256(b"".join(text for files in support for _, text in files)).hexdigest()
    advice = "raise opwright.__version__, and put it in SUPPORT_FILES with the new digest"
    assert {opwright.__version__: digest[:16]} == SUPPORT_FILES, advice


@all_templates
def test_a_project_of_format_2_becomes_a_new_one(template, second_release, tmp_path):
    folder = tmp_path / "old"
    second_release("new", "my-ops", "--template", template, "--dir", folder).check_returncode()
    before, today = files(folder), files(new("my-ops", tmp_path / "new", template))
    assert json.loads(before[record.PATH])["format_version"] == 2
    update(folder)
    after = files(folder)
    assert after[record.PATH] == today[record.PATH]
    renewed = {*map(Path, json.loads(after[record.PATH])["files"]), Path("tests/conftest.py")}
    assert all(after[path] == today[path] for path in renewed)
    assert all(after[path] == before[path] for path in before.keys() - renewed - {record.PATH})


def test_an_edited_conftest_is_kept(second_release, tmp_path, capsys):
    second_release("new", "my-ops", "--dir", tmp_path).check_returncode()
    append(tmp_path / "tests/conftest.py", "# mine\n")
    update(tmp_path)
    assert (tmp_path / "tests/conftest.py").read_text().endswith("# mine\n")
    assert "does not import tests/summary.py" in capsys.readouterr().out


def test_a_deleted_file_stays_away_unless_something_needs_it(ops, capsys):
    shutil.rmtree(".github")
    CHECKS.unlink()
    update(ops)
    assert CHECKS.exists() and not Path(".github").exists()
    assert "left out  .github/workflows/ci.yml" in capsys.readouterr().out


def test_a_header_arrives_once_the_users_code_includes_it(ops):
    assert not Path("csrc/cuda/reduce.cuh").exists()
    Path("csrc/cuda/mine.cu").write_text('#include "cuda/reduce.cuh"\n')
    update(ops)
    assert Path("csrc/cuda/reduce.cuh").exists()


def test_a_file_is_held_back_until_what_it_needs_is_merged(ops, later, capsys):
    append(Path("toolchain.py"), "# mine\n")
    append(later / "toolchain.py", "def new_check(): ...\n")
    append(later / "setup.py", "toolchain.new_check()\n")
    update(ops)
    assert "held back setup.py, which needs new_check from toolchain.py" in capsys.readouterr().out
    assert "new_check" not in Path("setup.py").read_text()
    append(Path("toolchain.py"), "def new_check(): ...\n")
    update(ops)
    assert "new_check" in Path("setup.py").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("<<<<<<< HEAD", "is not valid JSON"),
        ("[]", 'does not have "format_version": 3'),
        ({"format_version": 4}, "needs a newer Opwright"),
        ({"template": "rust"}, "not one of cpp, triton, aten"),
        ({"package": "../other"}, "not a package in src/"),
        ({"files": []}, 'does not have "files"'),
    ],
)
def test_a_damaged_record_is_refused(change, cause, ops, capsys):
    fields = json.loads(record.PATH.read_text())
    record.PATH.write_text(change if isinstance(change, str) else json.dumps(fields | change))
    before = files(ops)
    assert main(["update"]) == 2
    assert cause in capsys.readouterr().err and files(ops) == before


@all_templates
@pytest.mark.parametrize("name", ["my-ops", "check"])  # the templates have `check` in other places
def test_an_old_project_gets_todays_support_files(template, name, old_project, tmp_path, capsys):
    folder = old_project(name, tmp_path / "old", template)
    before, today = files(folder), files(new(name, tmp_path / "new", template))
    update(folder)
    assert "edited" not in capsys.readouterr().out
    after = files(folder)
    support = set(map(Path, json.loads(after[record.PATH])["files"]))
    assert {path for path in after if after[path] != before.get(path)} <= {*support, record.PATH}
    assert all(after[path] == today[path] for path in support)
    assert {path for path in before if b"Support file:" in (today.get(path) or b"")} <= support


def test_an_edit_in_an_old_project_is_kept(old_project, tmp_path, capsys):
    folder = old_project("my-ops", tmp_path / "old")
    edited = (folder / LAYOUT).read_text().replace("int64_t", "int32_t", 1)  # of the same length
    (folder / LAYOUT).write_text(edited)
    for _ in range(2):
        update(folder)
        assert "--- a/csrc/layout.h" in capsys.readouterr().out
        assert (folder / LAYOUT).read_text() == edited


def test_the_fingerprints_are_those_of_the_first_release(first_release):
    stored = json.loads(Path(record.__file__).with_name("first_release.json").read_text())
    for template in TEMPLATES:
        package = f"extension_{template}"
        for name, fingerprint in stored[template].items():
            text = (first_release / package / name.format(package=package)).read_bytes()
            assert record.fingerprint(text, package) == fingerprint, name

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("sandbox")

from sandbox import Environment  # noqa: E402


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A module's folder. Everything must work in a path with a space."""
    return tmp_path_factory.mktemp("with space")


@pytest.fixture(scope="module")
def env(home):
    return Environment(home / "env")


def unpack(name, tmp_path_factory):
    """The templates and `opwright new` as they were released. They are stored, because a shallow
    clone and the source archive have no history. This made the files, from 1760f3a and 1b7d84c:

    git archive COMMIT extension_{cpp,triton,aten} src/opwright/{new,templates.py} | xz -9
    """
    folder = tmp_path_factory.mktemp(name.replace("_", " "))
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return unpack("first_release", tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    """A function that runs that release's `new`, `add` or `update`, and returns the process."""
    folder = unpack("second_release", tmp_path_factory)
    code = (
        "import argparse, sys; sys.path.insert(0, sys.argv.pop(1)); "
        "from opwright.new import command; "
        "parser = argparse.ArgumentParser(); command.add_parsers(parser.add_subparsers()); "
        "arguments = parser.parse_args(); sys.exit(arguments.run(arguments))"
    )
    python = [sys.executable, "-I", "-S", "-c", code, folder / "src"]
    return lambda *words: subprocess.run([*python, *words], capture_output=True, text=True)


@pytest.fixture(scope="session")
def old_project(first_release):
    """A function that makes a project with the first release's own command."""
    code = (
        "import argparse, sys; sys.path.insert(0, sys.argv.pop(1)); "
        "from opwright.new import command; "
        "parser = argparse.ArgumentParser(); command.add_parser(parser.add_subparsers()); "
        "sys.exit(command.run(parser.parse_args()))"
    )

    def make(name, folder, template="cpp"):
        python = [sys.executable, "-I", "-S", "-c", code, first_release / "src"]
        subprocess.run([*python, "new", name, "--template", template, "--dir", folder], check=True)
        return folder

    return make

"""The tool, installed outside the checkout, with the templates inside it."""

import json
import re
import shutil
import tarfile
from email import message_from_bytes

import pytest
from sandbox import ROOT, Environment, contents, files, git_url, new

from opwright.new import project
from opwright.templates import TEMPLATES

pytestmark = pytest.mark.slow

BUILD_TOOLS = ["pip", "pip-*", "hatchling*", "packaging*", "pathspec*", "pluggy*"]
BUILD_TOOLS += ["tomlkit*", "trove_classifiers*"]


@pytest.fixture(scope="module")
def checkout(home):
    """The files that the tool is built from, in a checkout that has been built in."""
    folder = home / "checkout"
    for name in ("src", *(f"extension_{template}" for template in TEMPLATES)):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("build"))
    for path in filter(lambda path: path.is_file(), ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, folder)
    for name in (
        "build/a.o",
        "src/extension_cpp/_cpu.abi3.so",
        "src/extension_cpp/_build_info.json",
    ):
        (folder / "extension_cpp" / name).parent.mkdir(exist_ok=True)
        (folder / "extension_cpp" / name).touch()
    return folder


@pytest.fixture(scope="module")
def wheel(env, checkout, home):
    return env.wheel(checkout, home / "wheel")


def test_the_wheel_holds_the_templates_and_no_leftovers(wheel):
    packed = contents(wheel)
    assert {name: text for name, text in packed.items() if "/_templates/" in name} == {
        f"opwright/_templates/extension_{template}/{path}": text
        for template in TEMPLATES
        for path, text in project.read(template).items()
    }
    assert {"opwright/py.typed", "opwright/new/first_release.json"} <= set(packed)
    assert all(re.match(r"opwright(/|-.*\.dist-info/)", name) for name in packed)


def test_the_tool_needs_only_torch(wheel):
    (metadata,) = (text for name, text in contents(wheel).items() if name.endswith("/METADATA"))
    requirements = message_from_bytes(metadata).get_all("Requires-Dist")
    assert [re.match(r"\w+", line)[0] for line in requirements if "extra" not in line] == ["torch"]


def test_the_sdist_gives_the_same_wheel(env, checkout, wheel, home):
    sdist = env.sdist(checkout, home / "sdist")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".o", ".pyc"))]
    assert contents(env.wheel(sdist, home / "from sdist")) == contents(wheel)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_tool_writes_what_the_checkout_would(source, checkout, wheel, tmp_path):
    env = Environment(tmp_path / "env", only=BUILD_TOOLS)  # neither Sphinx nor even torch
    env.install(wheel if source == "wheel" else git_url(checkout))
    assert str(env.packages) in env.code("import opwright; print(opwright.template_path('cpp'))")
    for template in TEMPLATES:
        folder = tmp_path / template
        env.run(
            env.folder / "bin/opwright", "new", "my-ops", "--template", template, "--dir", folder
        )
        written, expected = files(folder), files(new("my-ops", tmp_path / "ours", template))
        shutil.rmtree(tmp_path / "ours")
        assert written.keys() == expected.keys()
        # Only these say where the tool came from.
        differing = {path.name for path in written if written[path] != expected[path]}
        assert differing <= {".opwright.json", "README.md", "ci.yml"}
        record = json.loads((folder / ".opwright.json").read_text())
        assert record["opwright"] == wheel.name.split("-")[1] and record["source"] is None


def test_no_page_installs_our_packages_by_bare_name():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("*/*.md"), *ROOT.glob("tutorials/*/*.py")]
    assert pages
    bare = r"(pip install|uv add)( -\S+)* [\"']?(opwright|extension[-_](cpp|triton|aten))(?![\w/-])"
    assert not [page.name for page in pages if re.search(bare, page.read_text())]

"""Where the site says that the project is, and where it says that PyTorch's names are."""

import pkgutil
import subprocess

import pytest

from sphinxext.site import install
from sphinxext.site.addresses import find_addresses
from sphinxext.site.links import Linker, torch_names

GITHUB = ("https://github.com/Some-One/ops", "https://some-one.github.io/ops/")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("REPOSITORY_URL", "SITE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clone_of(tmp_path):
    def make(remote):
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
        subprocess.run(["git", "remote", "add", "origin", remote], cwd=tmp_path, check=True)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("https://github.com/Some-One/ops.git", GITHUB),
        ("https://user:token@github.com/Some-One/ops/", GITHUB),
        ("git@github.com:Some-One/ops.git", GITHUB),
        ("ssh://git@github.com:22/Some-One/ops", GITHUB),
        (
            "git@github.com:a/a.github.io",
            ("https://github.com/a/a.github.io", "https://a.github.io/"),
        ),
        ("https://git.example.org:8443/a/b.git", ("https://git.example.org:8443/a/b", "")),
        ("git@work:a/b.git", ("", "")),
        ("/srv/git/ops.git", ("", "")),
        ("file:///srv/git/ops.git", ("", "")),
    ],
)
def test_the_remote_gives_the_addresses(clone_of, remote, expected):
    assert tuple(find_addresses(clone_of(remote)).values()) == expected


def test_an_archive_inside_another_repository_has_no_address(clone_of):
    (inner := clone_of(GITHUB[0]) / "opwright").mkdir()
    assert find_addresses(inner) == {"repository": "", "site": ""}


def test_the_settings_come_first(clone_of, monkeypatch):
    root = clone_of("https://example.org/a/b")
    monkeypatch.setenv("REPOSITORY_URL", GITHUB[0])
    monkeypatch.setenv("SITE_URL", "")  # as the workflow leaves it
    assert tuple(find_addresses(root).values()) == GITHUB
    monkeypatch.setenv("SITE_URL", "https://example.org/handbook")
    assert find_addresses(root)["site"] == "https://example.org/handbook/"
    monkeypatch.setenv("SITE_URL", "example.org")
    with pytest.raises(SystemExit, match="SITE_URL must be a web address"):
        find_addresses(root)


@pytest.mark.parametrize("repository", ["", "https://example.org/a/b"])
def test_commands_name_no_address_that_was_not_given(repository):
    needs = ["torch", "opwright", "extension_cpp", "extension_aten", "derivatives.py"]
    addresses = {"repository": repository, "site": ""}
    commands = install.commands(needs, addresses)
    assert (
        commands.count("://") == commands.count("https://example.org/a/b") == 4 * bool(repository)
    )
    assert commands.count("tar xf") == (not repository)
    downloads = [] if repository else ["wheel", "source", "derivatives.py"]
    assert install.to_download(needs, addresses) == downloads


@pytest.mark.parametrize(
    ("need", "installed", "requirement"),
    [
        ("torch", "2.11.0+cu128", "torch==2.11.0+cu128"),  # as on Colab
        ("torch", None, "torch>=2.11"),
        ("torch", "2.9.1", None),
        ("torch>=2.13", "2.11.0+cu128", None),
        ("torch>=2.13", None, "torch>=2.13"),
    ],
)
def test_a_notebook_never_replaces_torch(monkeypatch, need, installed, requirement):
    *check, pip = install.notebook_cell([need, "scipy"], {}).splitlines()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installed)
    monkeypatch.setattr("importlib.metadata.version", lambda name: installed)
    if requirement:
        exec("\n".join(check), names := {})
        assert pip.format(**names) == f'%pip install -q "{requirement}" scipy'
    else:
        with pytest.raises(RuntimeError, match="needs torch 2.1. or later, but you have 2"):
            exec("\n".join(check), {})


def test_each_name_that_links_to_pytorch_exists():
    assert len(torch_names()) > 80
    assert all(map(pkgutil.resolve_name, torch_names()))


@pytest.mark.parametrize(
    ("name", "page", "expected"),
    [
        ("register_fake", "", "torch.library.register_fake"),
        ("F.rms_norm", "", "torch.nn.functional.rms_norm"),
        ("func.grad", "", "torch.func.grad"),
        ("ops.rms_norm", "extension_triton", "extension_triton.ops.rms_norm"),
        ("ops.rms_norm", "extension_cpp", "extension_cpp.ops.rms_norm"),
        ("ops.rms_norm", "extension_cpp, extension_cpp and extension_triton", None),
        ("rms_norm", "", None),  # which could be the page's own
        ("grad", "", None),
        ("load", "", None),
    ],
)
def test_a_short_name_links_only_if_it_is_clear(name, page, expected):
    names = [*torch_names(), "extension_cpp.ops.rms_norm", "extension_triton.ops.rms_norm"]
    assert Linker({name: name for name in names}, page, "index").address(name) == expected

"""A project's workflow gets Opwright from where the user's copy came from."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml
from sandbox import new, update

import opwright
from opwright.templates import TEMPLATES

WORKFLOW = Path(".github/workflows/ci.yml")
REPOSITORY = "https://example.invalid/me/opwright"


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """A function that leaves what pip does after it has installed from an address."""
    info = tmp_path / "packages/opwright-7.7.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: opwright\nVersion: 7.7\n")
    monkeypatch.syspath_prepend(info.parent)
    return lambda **fields: (info / "direct_url.json").write_text(json.dumps(fields))


def setting(project):
    return yaml.safe_load((project / WORKFLOW).read_text())["env"]["OPWRIGHT_SOURCE"]


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({"url": f"{REPOSITORY}/a.whl"}, f"{REPOSITORY}/a.whl"),
        ({"url": "https://me:secret@example.invalid/a.whl"}, "https://example.invalid/a.whl"),
        (
            {"url": REPOSITORY, "vcs_info": {"vcs": "git", "requested_revision": "v1"}},
            f"git+{REPOSITORY}@v1",
        ),
        (
            {"url": REPOSITORY, "vcs_info": {"vcs": "git"}, "subdirectory": "tool"},
            f"git+{REPOSITORY}#subdirectory=tool",
        ),
    ],
)
@pytest.mark.parametrize("template", TEMPLATES)
def test_an_address_is_filled_in(template, fields, source, installed_from, tmp_path):
    installed_from(**fields)
    project = new("my-ops", tmp_path / "out", template, "none")
    assert setting(project) == source
    assert f'pip install "opwright @ {source}"' in (project / "README.md").read_text()
    record = json.loads((project / ".opwright.json").read_text())
    assert (record["opwright"], record["source"]) == (opwright.__version__, source)


@pytest.mark.parametrize(
    ("remote", "source"),
    [
        ("https://me:secret@example.invalid/me/opwright", f"git+{REPOSITORY}"),
        ("git@example.invalid:me/opwright.git", "git+ssh://git@example.invalid/me/opwright.git"),
        ("/home/me/opwright", ""),
    ],
)
def test_a_checkout_gives_its_remote(remote, source, installed_from, tmp_path):
    checkout = tmp_path / "a checkout"
    subprocess.run(["git", "init", "-q", checkout], check=True)
    subprocess.run(["git", "-C", checkout, "remote", "add", "origin", remote], check=True)
    installed_from(url=checkout.as_uri(), dir_info={"editable": True})
    assert setting(new("my-ops", tmp_path / "out", examples="none")) == source


@pytest.mark.parametrize("url", ["file:///home/me/a.whl", f"{REPOSITORY}/a.whl?token=secret"])
def test_without_an_address_the_user_is_told_what_to_fill_in(url, installed_from, tmp_path, capsys):
    installed_from(url=url)
    project = new("my-ops", tmp_path / "out", examples="none")
    assert setting(project) == ""
    assert f"fill in OPWRIGHT_SOURCE in {WORKFLOW}" in capsys.readouterr().out
    assert "fill in `OPWRIGHT_SOURCE`" in (project / "README.md").read_text()


def test_update_follows_the_tool_unless_the_user_has_chosen(installed_from, tmp_path, capsys):
    project = new("my-ops", tmp_path / "out", examples="none")
    for release in ("1.whl", "2.whl"):
        installed_from(url=f"{REPOSITORY}/{release}")
        update(project)
        assert setting(project) == f"{REPOSITORY}/{release}"
    (project / WORKFLOW).write_text((project / WORKFLOW).read_text().replace("2.whl", "mine.whl"))
    installed_from(url=f"{REPOSITORY}/3.whl")
    update(project)
    assert setting(project) == f"{REPOSITORY}/mine.whl"
    assert "edited" not in capsys.readouterr().out

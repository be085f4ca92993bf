"""Finds the addresses of the repository and of the site. One that is not known stays empty."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import TypedDict
from urllib.parse import urlsplit

from scripts.sources import ROOT


class Addresses(TypedDict):
    repository: str
    site: str
    """With a slash at its end."""


def find_addresses(root: Path = ROOT) -> Addresses:
    repository = _setting("REPOSITORY_URL") or _web_address(_remote(root))
    site = _setting("SITE_URL")
    if not site and (match := re.fullmatch(r"https://github\.com/([^/]+)/([^/]+)", repository)):
        # Where the workflow publishes it. A repository with the host's name is served at its root.
        host = f"{match[1].lower()}.github.io"
        site = f"https://{host}" if match[2].lower() == host else f"https://{host}/{match[2]}"
    return {"repository": repository, "site": site and f"{site}/"}


def _setting(name: str) -> str:
    value = os.environ.get(name, "").strip()
    address = _web_address(value)
    if value and not address:
        sys.exit(f"error: {name} must be a web address, which starts with https:// or http://.")
    return address


def _remote(root: Path) -> str:
    if not (root / ".git").exists():  # an unpacked archive may lie in someone else's repository
        return ""
    try:
        command = ["git", "config", "--get", "remote.origin.url"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def _web_address(remote: str) -> str:
    """Return a remote as a browser takes it, with no user or password. A folder has none."""
    if match := re.fullmatch(r"[\w.-]+@([\w.-]+):/?(.+)", remote):
        remote = f"ssh://{match[1]}/{match[2]}"
    parts = urlsplit(remote)
    path = parts.path.rstrip("/").removesuffix(".git")
    if parts.scheme in ("http", "https") and parts.hostname:
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    # A host with no dot is a nickname from the user's SSH settings.
    if parts.scheme in ("ssh", "git") and "." in (parts.hostname or ""):
        return f"https://{parts.hostname}{path}"
    return ""

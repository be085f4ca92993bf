"""Where this copy of Opwright came from, so that a project can get it from there too."""

import json
import re
import subprocess
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from opwright.new.project import Files

_SETTING = re.compile(rb"^( +OPWRIGHT_SOURCE:) *([^\r\n]*)", re.M)


def source() -> str | None:
    """Return what follows `opwright @` for pip, or None if no other machine could use it."""
    try:
        # The installer leaves this file: https://packaging.python.org/specifications/direct-url/
        direct = json.loads(metadata.distribution("opwright").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url, vcs = direct.get("url", ""), direct.get("vcs_info")
    if url.startswith("file:") and (folder := Path(unquote(urlsplit(url).path))).is_dir():
        url, vcs = _remote(folder), {"vcs": "git"}

    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ssh", "git") or parts.query:  # may be a token
        return None
    user = "git@" if parts.scheme == "ssh" and parts.username == "git" else ""
    url = f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    if vcs:
        revision = vcs.get("requested_revision")
        url = f"{vcs['vcs']}+{url}" + (f"@{revision}" if revision else "")
    return url + (f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else "")


def _remote(folder: Path) -> str:
    if not (folder / ".git").exists():
        return ""  # git would answer for a repository further up
    command = ["git", "-C", str(folder), "config", "--get", "remote.origin.url"]
    try:
        url = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
    return re.sub(r"^([\w.-]+@[\w.-]+):/?", r"ssh://\1/", url)


def setting(text: bytes) -> bytes | None:
    """Return the value of OPWRIGHT_SOURCE in a workflow, as it is written there."""
    return match[2] if (match := _SETTING.search(text)) else None


def quoted(source: str | None) -> bytes:
    return json.dumps(source or "").encode()


def with_setting(text: bytes, value: bytes) -> bytes:
    return _SETTING.sub(lambda match: match[1] + b" " + value, text, count=1)


def filled_in(files: Files, source: str | None) -> Files:
    return {path: with_setting(text, quoted(source)) for path, text in files.items()}

"""Puts the tool's wheel, the source archive and derivatives.py on the site, and links to them."""

import shutil
import subprocess
import sys
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import ReferenceRole

import opwright
from scripts.sources import ROOT

_VERSION = opwright.__version__
FOLDER = "_downloads"
SOURCE_FOLDER = f"opwright-{_VERSION}"
FILES = {
    "wheel": f"opwright-{_VERSION}-py3-none-any.whl",
    "source": f"{SOURCE_FOLDER}.tar.gz",
    "derivatives.py": "derivatives.py",
}
DERIVATIVES = ROOT / "extension_cpp/src/extension_cpp/_derivatives.py"


def setup(app: Sphinx) -> None:
    app.add_role("get", GetRole())
    app.connect("build-finished", _write)


class GetRole(ReferenceRole):
    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        if self.target not in FILES:
            text = f"{self.target} is none of the downloads: {', '.join(FILES)}"
            return [], [self.inliner.reporter.error(text, line=self.lineno)]
        name = FILES[self.target]
        address = f"{'../' * self.env.docname.count('/')}{FOLDER}/{name}"
        title = self.title if self.has_explicit_title else name
        return [nodes.reference("", title, refuri=address)], []


def _write(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    folder = Path(app.outdir, FOLDER)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(DERIVATIVES, folder / FILES["derivatives.py"])
    command = [sys.executable, "-m", "hatchling", "build", "--directory", str(folder)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}\nerror: the wheel and the source archive could not be built.")

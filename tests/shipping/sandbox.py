"""Light environments to install into, and projects to install. Nothing here needs the network."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from opwright.cli import main
from opwright.new.manifest import Template

ROOT = Path(__file__).resolve().parents[2]
QUICK = "not (slow or audit)"
OFFLINE = ("--no-build-isolation", "--no-deps", "--no-index")
SWITCHES = ("USE_CUDA", "DEBUG", "TORCH_CUDA_ARCH_LIST", "PYTHONPATH", "VIRTUAL_ENV")


class Environment:
    """A new venv that borrows this one's packages. The editable installs are not among them,
    since Python does not read the .pth files of a folder that a .pth file names."""

    def __init__(self, folder, only=None):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        lenders = site.getsitepackages()
        if only is None:
            (self.packages / "borrowed.pth").write_text("\n".join(lenders))
            only = ["opwright_collect_rarely.pth"]
        for pattern in only:
            for path in (path for lender in lenders for path in Path(lender).glob(pattern)):
                if not (self.packages / path.name).exists():
                    (self.packages / path.name).symlink_to(path)

    def run(self, *command, cwd=None, fails=False, **variables):
        """Return what the command prints. CUDA is off unless `variables` say otherwise, and a
        variable that is None is unset."""
        path = [self.python.parent, Path(sys.executable).parent, os.environ["PATH"]]
        environment = {key: value for key, value in os.environ.items() if key not in SWITCHES}
        environment |= {"PATH": os.pathsep.join(map(str, path)), "USE_CUDA": "0"}
        environment |= {"PIP_NO_CACHE_DIR": "1", "OMP_NUM_THREADS": "1", **variables}
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env={key: str(value) for key, value in environment.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode != 0) == fails, result.stdout[-6000:]
        return result.stdout

    def module(self, *arguments, **options):
        return self.run(self.python, "-m", *arguments, **options)

    def code(self, code, **options):
        return self.run(self.python, "-c", code, **options)

    def install(self, *arguments, **options):
        return self.module("pip", "install", "-v", *OFFLINE, *arguments, **options)

    def wheel(self, project, into, **options):
        self.module("pip", "wheel", *OFFLINE, "--wheel-dir", into, project, **options)
        (wheel,) = into.glob("*.whl")
        return wheel

    def sdist(self, project, into, **options):
        arguments = "--sdist", "--no-isolation", "--skip-dependency-check", "--outdir", into
        self.module("build", *arguments, project, **options)
        (sdist,) = into.glob("*.tar.gz")
        return sdist

    def pytest(self, project, *selection, **variables):
        """Run a project's tests, and return how many passed."""
        output = self.module("pytest", "-q", *selection, cwd=project, **variables)
        return int(re.search(r"(\d+) passed", output.splitlines()[-1])[1])


def new(name, folder, template="cpp", examples="all"):
    options = ["--template", template, "--examples", examples, "--dir", str(folder)]
    assert main(["new", name, *options]) == 0
    return folder


def add(project, name, like):
    assert main(["add", name, "--like", like, "--dir", str(project)]) == 0


def update(project):
    assert main(["update", "--dir", str(project)]) == 0


def remove(project, name):
    """Remove an operator as the README says: the files named after it, and its line."""
    for folder in ("csrc", "src", "tests", "app"):
        for pattern in (f"{name}.*", f"{name}_*.*", f"test_{name}.*"):
            for path in list((project / folder).rglob(pattern)):
                path.unlink()
    (index,) = [*project.glob("src/*/ops/__init__.py"), *project.glob("src/*/ops.py")]
    index.write_text(re.sub(rf"(?m)^(from \.)?{name}\b.*\n", "", index.read_text()))


def stems(template):
    return sorted(Template(template).examples)


def files(folder):
    """Everything below `folder`. A folder's content is None."""
    found = sorted(folder.rglob("*"))
    return {p.relative_to(folder): p.read_bytes() if p.is_file() else None for p in found}


def plain_copy(template, parent):
    """What `cp -r` makes, leftovers and all."""
    return shutil.copytree(ROOT / f"extension_{template}", parent / f"extension_{template}")


def git_url(folder):
    """Commit all of `folder` to a new repository, and return the URL that pip clones."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    git += ["-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}

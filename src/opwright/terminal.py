"""Writes the files of a tutorial and types its commands, so that a page shows only what ran.

The tutorials are scripts that people download, so this has to be installed with the tool.
"""

import os
import re
import shlex
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from opwright import processes

# Each must run in the terminal's own environment, whose packages the installed commands cannot see.
_COMMANDS = {
    "opwright": "opwright",
    "pip": "pip",
    "pytest": "pytest",
    "torchrun": "torch.distributed.run",
}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_EXCEPTION = re.compile(r"^(?:\[rank0\]: )?(?:[a-z_]\w*\.)*(?=[A-Z]\w+: )", re.M)


class Terminal:
    """A shell in an empty folder, with a Python environment that borrows this one's packages.

    What it installs stays in that environment, and pip fetches nothing. Both are removed with the
    object. `variables` are added to the environment variables.
    """

    def __init__(self, **variables: str) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._root = Path(self._scratch.name).resolve()
        self._home = self.folder = self._root / "home"
        self._moves: dict[str, str] = {}
        self.folder.mkdir()
        (self._root / "tmp").mkdir()

        environment = self._root / "env"
        venv.create(environment, symlinks=True)
        folders = [
            *site.getsitepackages(),
            *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
        ]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        next(environment.glob("lib/*/site-packages")).joinpath("lent.pth").write_text(
            "".join(lines)
        )
        python = shlex.quote(str(environment / "bin/python"))
        for name, module in _COMMANDS.items():
            command = environment / "bin" / name
            command.write_text(f'#!/bin/sh\nexec {python} -P -m {module} "$@"\n')
            command.chmod(0o755)

        path = [str(environment / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]
        self._variables = {
            "PATH": os.pathsep.join(path),
            "TMPDIR": str(self._root / "tmp"),
            "PIP_NO_INDEX": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PYTHONDONTWRITEBYTECODE": "1",  # or a file that is edited within a second is stale
            "NO_COLOR": "1",
            "COLUMNS": "90",
            **variables,
        }

    def write(self, path: str, text: str) -> None:
        """Write a file. The text may start with a line break, which is left out."""
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.removeprefix("\n"))

    def edit(self, path: str, *changes: tuple[str, str]) -> None:
        """Change a file. Each change is a text that occurs once in it, and what takes its place."""
        self.write(path, edited(path, (self.folder / path).read_text(), *changes))

    def run(self, commands: str, *, fails: bool = False, keep: str = "") -> str:
        """Run the lines in a shell, and print and return their standard output.

        With `fails`, the commands must fail, and the exception or error that they end with is
        added. With `keep`, only what that regular expression matches is printed, each text once.
        A process that they leave running is stopped when they end.
        Commands that end in another folder run only once, since they cannot start from there.
        """
        if commands in self._moves:
            output = self._moves[commands]
        else:
            start = self.folder
            status, output, errors = self._shell(commands)
            if bool(status) != fails:
                outcome = f"ended with status {status}" if status else "were meant to fail"
                raise RuntimeError(f"These commands {outcome}:\n{commands}\n{output}{errors}")
            if fails and not keep and (found := list(_EXCEPTION.finditer(errors))):
                errors = errors[found[-1].end() :]
            output = self._without_paths(_COLOUR.sub("", output + errors * fails))
            if self.folder != start:
                self._moves[commands] = output
        matches = dict.fromkeys(match[0] for match in re.finditer(keep, output, re.M))
        if shown := "\n".join(matches) if keep else output.strip("\n"):
            print(shown)
        return output

    def _shell(self, commands: str) -> tuple[int, str, str]:
        last_folder = self._root / "folder"
        script = f"set -e\n{commands}\npwd > {shlex.quote(str(last_folder))}"
        # Output goes to files, because a process that the commands leave behind would hold a pipe.
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            with processes.group(
                ["sh", "-c", script],
                grace=5,
                cwd=self.folder,
                env=os.environ | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            ) as process:
                status = process.wait()
            if status == 0:
                self.folder = Path(last_folder.read_text().removesuffix("\n"))
            output.seek(0)
            errors.seek(0)
            return status, output.read(), errors.read()

    def _without_paths(self, text: str) -> str:
        for folder in (self.folder, self._home, self._root, *site.getsitepackages(), sys.prefix):
            text = text.replace(f"{folder}/", "")
        return text


def edited(path: str, text: str, *changes: tuple[str, str]) -> str:
    """Return the text with the changes made. One that it has already is not made again."""
    for old, new in changes:
        if new in text and (old in new or old not in text):
            continue
        if (count := text.count(old)) != 1:
            raise ValueError(f"{path} must have this text once, but has it {count} times:\n{old}")
        text = text.replace(old, new)
    return text

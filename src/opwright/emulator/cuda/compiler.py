"""Runs the C++ compiler, and says in its place what the emulator lacks."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from opwright.emulator.cuda import cache, headers, unchanged
from opwright.emulator.cuda.flags import COMMON
from opwright.emulator.cuda.rewrite import REFUSAL, feature_of, unsupported
from opwright.emulator.faults import BuildError

HERE = Path(__file__).resolve().parent
_PLACE = re.compile(r"^(?:In file included from | +from )?([^\s:][^:\n]*):(\d+)[:,]", re.MULTILINE)
_NO_HEADER = re.compile(r"fatal error: '?([^\s:']+)'?(?:: No such file| file not found)")
_CUDAS_HEADER = re.compile(
    r"(cub|thrust|cuda|nv\w*|cooperative_groups|THC|.*/cuda)/|(cuda_|cu[A-Z]|nv|nccl|sm_\d)"
)
_NO_NAME = re.compile(
    r"error: (?:'(?:class |struct )?(?:\w+::)?(\w+)(?:<.*>)?' (?:is not a member of|in namespace)"
    r"|no (?:member|template|type) named '(\w+)' in(?: namespace)?)"
    r" '(cub|thrust|cuda|nvcuda|cooperative_groups)\b([:\w]*)"
    r"|error: '((?:cub|thrust|(?:nvcuda::)?wmma)::\w+)' has not been declared"
    r"|error: .*'((?:cuda[A-Z]|curand)\w*)' (?:was not declared|does not name)"
    r"|error: (?:use of undeclared identifier|unknown type name) '((?:cuda[A-Z]|curand)\w*)'"
)


def command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


def version() -> str:
    """It is kept in the cache, so that a run with nothing to build starts no compiler."""
    if not shutil.which((words := command())[0]):
        raise BuildError(f"no C++ compiler: {words[0]!r} was not found. Install g++, or set CXX.")
    programs = unchanged.stamps(filter(None, map(shutil.which, words)))

    def ask(answer: Path) -> None:
        answer.write_bytes(subprocess.run([*words, "--version"], capture_output=True).stdout)

    key = words, programs, os.environ.get("PATH")
    return cache.get(cache.path_of("version.txt", key), ask).read_text()


def is_clang() -> bool:
    return "clang" in version()


def product(name: str, ingredients: object) -> Path:
    """Where the cache keeps what this compiler makes of these."""
    return cache.path_of(name, (version(), command()[1:], COMMON, ingredients))


def includes(ours: bool = True) -> list[str]:
    folders = [HERE / "include", cache.folder_of("include", headers.written())] if ours else []
    folders += [*headers.TORCHS, Path(sysconfig.get_path("include"))]
    return [flag for folder in folders for flag in ("-isystem", str(folder))]


@functools.cache
def our_headers() -> list[bytes]:
    return [path.read_bytes() for path in sorted(HERE.glob("include/**/*")) if path.is_file()]


def run(*arguments: object, folder: Path | None = None) -> str:
    result = subprocess.run(
        [*command(), "-pipe", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
    )
    if result.returncode == 0:
        return result.stdout.decode(errors="surrogateescape")
    report = result.stderr.decode(errors="replace")
    if refused := re.search(REFUSAL + "([0-9a-f]+)", report):
        raise BuildError(bytes.fromhex(refused[1]).decode())
    first_error = "".join(re.split(r"(error: .*)", report)[:2])
    if lacking := _lacking(first_error):
        raise unsupported(_users_place(first_error), lacking)
    lines = [line[:400] for line in report.splitlines()]
    if re.search(r"error: .*(not declared|undeclared|no member)", report):
        lines.insert(0, "(If nvcc accepts it, the missing name is a part of CUDA not emulated.)")
    raise BuildError("\n".join(["The source does not compile for the emulator.", *lines[:40]]))


def _lacking(error: str) -> str | None:
    """The header or the name of CUDA's that this error is about, if any."""
    if header := _NO_HEADER.search(error):
        is_cudas = _CUDAS_HEADER.match(header[1]) and f'"{header[1]}"' not in error
        return feature_of(header[1].partition("/")[0]) or (f"<{header[1]}>" if is_cudas else None)
    if not (name := _NO_NAME.search(error)):
        return None
    return f"{name[3]}{name[4]}::{name[1] or name[2]}" if name[3] else name[name.lastindex or 0]


def _users_place(error: str) -> str:
    """The line of the error. If that is in a library's header, the user's line that led there."""
    *earlier, last = _PLACE.findall(error) or [("the source", "1")]
    libraries = tuple(includes()[1::2])
    own = [place for place in (last, *earlier) if not place[0].startswith(libraries)]
    return ":".join(own[0] if own else last)

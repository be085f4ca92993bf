"""Sets up the environment, and installs the tool and the templates into it when they are stale.

Both steps keep stamps inside the environment, so that a second run does nothing and needs no
network. Standard library only.
"""

import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from py_compile import PycInvalidationMode

from scripts.sources import ROOT, TEMPLATES, digest

SWITCHES = ("USE_CUDA", "DEBUG", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CC", "CXX", "CXXFLAGS")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def is_current(stamp: Path, state: str) -> bool:
    return stamp.is_file() and stamp.read_text() == state


def check_compiler() -> None:
    if not shutil.which(compiler()[0]):
        sys.exit(f"error: no C++ compiler: {compiler()[0]} was not found. Install g++, or set CXX.")
    # Inductor compiles with OpenMP. g++ brings its own, but Clang's is a package apart.
    if sys.platform == "darwin":
        homes = [os.environ.get(name) for name in ("OMP_PREFIX", "CONDA_PREFIX")]
        homes += ["/opt/homebrew/opt/libomp", "/usr/local/opt/libomp"]
        found = any(home and Path(home, "include", "omp.h").exists() for home in homes)
        advice = "Run `brew install libomp`, or set OMP_PREFIX to where it is."
    else:
        command = [*compiler(), "-fopenmp", "-fsyntax-only", "-x", "c++", "-"]
        source = b"#include <omp.h>\n"
        found = subprocess.run(command, input=source, capture_output=True).returncode == 0
        advice = "On Debian, install libomp-dev, or libomp-N-dev for clang++-N."
    if not found:
        sys.exit(f"error: {compiler()[0]} has no OpenMP, which torch.compile needs. {advice}")


def prepare_environment(venv: Path) -> None:
    check_compiler()
    python, stamp = str(venv / "bin" / "python"), venv / ".opwright-requirements"
    if not Path(python).exists():
        if venv.exists() and any(venv.iterdir()) and not (venv / "pyvenv.cfg").exists():
            sys.exit(f"error: VENV={venv} is not empty, and is not a Python environment.")
        print(f"Creating {venv}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(venv)], check=True)

    state = digest(["requirements.txt"])
    if is_current(stamp, state):
        return
    for command in (["pip", "--version"], ["ensurepip", "--default-pip"]):
        if subprocess.run([python, "-m", *command], capture_output=True).returncode == 0:
            break
    else:
        sys.exit(f"error: {python} has neither pip nor ensurepip. On Debian, install python3-venv.")
    print("Installing requirements.txt (torch can be several GB)", flush=True)
    run_with_progress(
        [python, "-m", "pip", "install", "-r", "requirements.txt"],
        r"^\s*((?:Collecting|Downloading|Installing collected packages)[^:<>=]*)",
    )
    stamp.write_text(state)


def hide_spaces_from_torch() -> None:
    """Inductor does not quote torch's own folder for the linker, so it fails if that has a space.
    Have this environment's Python reach its packages through a link without one."""
    packages = sysconfig.get_path("purelib")
    if " " not in packages:
        return
    cache = Path.home() / ".cache"
    folder = Path(tempfile.gettempdir()) if " " in str(cache) else cache
    link, target = folder / f"opwright-{digest([], packages)[:16]}", os.path.realpath(packages)
    if os.path.realpath(link) != target:
        folder.mkdir(exist_ok=True)
        link.symlink_to(target)
    # Python runs this line at start-up. It does nothing if the link has gone or changed.
    Path(packages, "opwright_no_spaces.pth").write_text(
        f"import os, sys; ok = os.path.realpath({str(link)!r}) == {target!r}; "
        f"sys.path[:] = [{str(link)!r} if p == {packages!r} else p for p in sys.path] "
        "if ok else sys.path\n"
    )


def start_python_sooner() -> None:
    """A third of the time that it takes to import torch's compiler and exit goes to the garbage
    collector, which finds nothing. Have it run rarely, in the processes that make starts.

    Also compile our own modules, which an editable install does not do. Where Python may not write
    bytecode, as in many containers, every process would compile them again."""
    for folder in (ROOT / "src", *(ROOT / template / "src" for template in TEMPLATES)):
        # Checked against the source's hash, since an edit may keep its length and its second.
        compileall.compile_dir(folder, quiet=2, invalidation_mode=PycInvalidationMode.CHECKED_HASH)
    Path(sysconfig.get_path("purelib"), "opwright_collect_rarely.pth").write_text(
        "import atexit, gc, os; os.environ.get('OPWRIGHT_COLLECT_RARELY') == '1' and "
        "(gc.set_threshold(100_000), atexit.register(gc.freeze))\n"
    )


def build_state(folder: str) -> str:
    """Everything that an editable install depends on. Python sources are not: they are live."""
    project = ROOT / folder
    inputs = [f"{folder}/pyproject.toml"]
    facts: list[object] = [str(project), metadata.version("torch")]
    if (project / "csrc").is_dir():
        inputs += [f"{folder}/csrc", *(f"{folder}/{p.name}" for p in sorted(project.glob("*.py")))]
        facts += [os.environ.get(name) for name in SWITCHES]
        facts += [shutil.which("nvcc"), shutil.which(compiler()[0])]
        # The libraries too: `make clean`, or a build for another environment, replaces them.
        facts += [(p.name, p.stat().st_mtime_ns) for p in sorted(project.glob("src/*/*.so"))]
    # And where the install points: someone may have removed it, or installed another copy.
    name = "opwright" if folder == "." else folder
    urls = Path(sysconfig.get_path("purelib")).glob(f"{name}-*.dist-info/direct_url.json")
    return digest(inputs, facts, [url.read_text() for url in urls])


def install_extensions(venv: Path) -> None:
    hide_spaces_from_torch()
    start_python_sooner()
    for folder in (".", *TEMPLATES):
        name = "opwright" if folder == "." else folder
        stamp = venv / f".opwright-{name}"
        if is_current(stamp, build_state(folder)):
            continue
        stamp.unlink(missing_ok=True)
        print(f"Building {name}", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
        run_with_progress(
            [*pip, "--no-index", "-v", "-e", str(ROOT / folder)],
            r"^\s*(\[\d+/\d+\] ).* -c .*?(csrc/\S+?)'? -o|(built without CUDA.*)",
        )
        stamp.write_text(build_state(folder))


def run_with_progress(command: list[str], progress: str) -> None:
    """Print the groups of each line that matches `progress`; print all lines if it fails."""
    lines = []
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if match := re.search(progress, line):
                print(" ", "".join(match.groups("")).strip(), flush=True)
    if process.returncode != 0:
        errors = [line.strip() for line in lines if re.search(r"\berror: (?!subprocess)", line)]
        sys.exit(
            "".join(lines) + "\n" + "\n".join([*errors[:3], f"error: {shlex.join(command)} failed"])
        )


if __name__ == "__main__":
    step = {"environment": prepare_environment, "extensions": install_extensions}[sys.argv[1]]
    step(Path(sys.argv[2]).absolute())

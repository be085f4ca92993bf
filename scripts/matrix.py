"""`make matrix`: the project on other releases of torch, other compilers and other machines.

Name the rows to run, or none for all. The rows download several GB, and keep their environments in
$MATRIX_DIR (by default _build/matrix). PYTHON_3_12 and the like name an interpreter that is not
found by itself.
"""

import argparse
import functools
import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from opwright.new import project
from opwright.templates import TEMPLATES
from scripts import arm
from scripts.environments import (
    FOLDER,
    TORCHES,
    UV,
    Failed,
    bare,
    fresh,
    like_this_one,
    require,
    run,
    with_torch,
)
from scripts.sources import ROOT
from sphinxext import opening

KERNEL_TESTS = ("-m", "kernel and not emulated")
STAND_IN = str(ROOT / "scripts" / "stand_in")


def copy_of(template: str, parent: Path) -> Path:
    folder = parent / f"extension_{template}"
    project.write(project.read(template), folder)
    return folder


def pytest(python: Path, folder: Path, *selection: str) -> str:
    """Run a project's tests, and return pytest's last line."""
    output = run(python, "-m", "pytest", "-q", "-rfE", *selection, cwd=folder)
    return output.splitlines()[-1].rpartition(" in ")[0]


@functools.cache
def the_wheel() -> Path:
    """Build the one wheel: from an sdist, in isolation, on the newest torch, with CUDA kernels."""
    folder = copy_of("cpp", fresh("wheel"))
    run(*UV, "build", "--python", sys.executable, cwd=folder, USE_CUDA="1" if nvcc() else "0")
    (wheel,) = folder.glob("dist/*.whl")
    run(sys.executable, "-m", "abi3audit", "--strict", wheel)
    run(sys.executable, "-m", "zipfile", "--extract", wheel, folder / "build" / "unpacked")
    audit = Path(sys.executable).with_name("torch-abi-audit")
    run(audit, "--check", "torch", folder / "build" / "unpacked" / "extension_cpp")
    return wheel


def nvcc() -> bool:
    return bool(shutil.which("nvcc") or os.environ.get("CUDA_HOME"))


def wheel_row(torch: str) -> str:
    """All of extension_cpp's tests, and the proofs of its examples, on the one wheel."""
    wheel, python = the_wheel(), with_torch(torch)
    run(*UV, "pip", "install", "--python", python, "--no-deps", "--reinstall", wheel)
    built_with = ask(python, "import extension_cpp as e; print(e.build_info()['torch'])")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()[:8]
    result = f"{pytest(python, wheel.parents[1])}; {pytest(python, ROOT, 'tests/examples/cpp')}"
    return f"{versions(python)}: wheel {digest}, built with {built_with}: {result}"


def source_row(torch: str) -> str:
    """Each template built against this torch, and its kernels and the tool tested."""
    python, parent, results = with_torch(torch), fresh(f"source-{torch}"), []
    for template in TEMPLATES:
        folder = copy_of(template, parent)
        options = ["--python", str(python), "--no-build-isolation", "--no-deps", "--reinstall"]
        run(*UV, "pip", "install", *options, folder)
        results.append(f"{template}: {pytest(python, folder, *KERNEL_TESTS)}")
    results.append(f"examples: {pytest(python, ROOT, 'tests/examples', *KERNEL_TESTS)}")
    results.append(f"emulator: {pytest(python, ROOT, 'tests/emulator')}")
    results.append(f"audit: {pytest(python, ROOT, 'tests/audit')}")
    return f"{versions(python)}: {'; '.join(results)}"


def isolated_row(installer: str) -> str:
    """From an empty environment to a tested project, with the installer's default isolation."""
    python, parent = bare(f"isolated-{installer}"), fresh(f"isolated-{installer}")
    install: list[str | Path] = [python, "-m", "pip", "install"]
    if installer == "uv":
        install = [*UV, "pip", "install", "--python", python]
    run(*install, "--no-deps", ROOT)
    results = []
    for template in ("cpp", "triton"):
        name = f"my-{template}-ops"
        run(python.with_name("opwright"), "new", name, "--template", template, cwd=parent)
        run(*install, f"./{name}[test]", cwd=parent)
        results.append(f"{template}: {pytest(python, parent / name, *KERNEL_TESTS)}")
    refusal = run(*install, "--no-deps", copy_of("aten", parent), fails=True)
    if "must be built against your own torch" not in refusal:
        raise Failed(f"extension_aten did not ask for --no-build-isolation:\n{refusal}")
    results.append("aten: refused, as it should be")
    summary = f"{versions(python)}: {'; '.join(results)}"
    shutil.rmtree(python.parents[1])  # several GB, which the next run must not reuse
    return summary


def checkout(name: str) -> Path:
    """A copy of the checkout to run make in, so that nothing here is rebuilt for another row."""
    copy = fresh(name)
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    paths = [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]
    project.write({path: (ROOT / path).read_bytes() for path in paths}, copy)
    return copy


def site_row(torch: str) -> str:
    python, copy = with_torch(torch, name=f"site-{torch}"), checkout(f"site-{torch}")
    before = versions(python)
    run("make", "html", f"VENV={python.parents[1]}", cwd=copy)
    if versions(python) != before:
        raise Failed(f"make html replaced {before} with {versions(python)}")
    return f"{before}: built {copy / '_build' / 'html'}"


def pages_row(torch: str) -> str:
    """Each tutorial that says it runs on this torch, as a script. Sphinx would upgrade torch."""
    python, parent = with_torch(torch, name=f"pages-{torch}"), fresh(f"pages-{torch}")
    needs = {p: opening.read(p.read_text()).needs for p in sorted(ROOT.glob("tutorials/*/*.py"))}
    pages = [page for page in needs if "torch" in needs[page]]  # the others name a later one
    others = {need for page in pages for need in needs[page] if " " not in need}
    others -= {"opwright", "derivatives.py", *(f"extension_{name}" for name in TEMPLATES)}
    install: list[str | Path] = [*UV, "pip", "install", "--python", python]
    run(*install, TORCHES[torch][1], *others)
    for template in TEMPLATES:
        run(*install, "--no-build-isolation", "--no-deps", "--reinstall", copy_of(template, parent))
    scripts = fresh(f"scripts-{torch}")  # where no project's folder can be taken for its package
    shutil.copy(next(parent.glob("*_cpp/src/*/_derivatives.py")), scripts / "derivatives.py")
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    for page in pages:
        run(python, shutil.copy(page, scripts), cwd=scripts, MPLBACKEND="Agg", PATH=path)
    return f"{versions(python)}: {len(pages)} of {len(needs)} pages ran"


def machine_row(name: str, **variables: Any) -> str:
    """`make test` with this torch, on the machine that `variables` make."""
    python, copy = like_this_one(), checkout(name)
    output = run("make", "test", f"VENV={python.parents[1]}", cwd=copy, **variables)
    outcomes = re.findall(r"(\d+) (passed|skipped)(?=.* in [\d.]+s)", output)
    passed, skipped = (sum(int(n) for n, o in outcomes if o == w) for w in ("passed", "skipped"))
    return f"{versions(python)}: built the site; {passed} passed, {skipped} skipped"


def clang_row(release: int) -> str:
    compiler = f"clang++-{release}"
    require(compiler, f"apt install clang-{release} libomp-{release}-dev")
    variables = {"CXX": compiler}
    # Debian lets only one Clang have its OpenMP installed, and Inductor needs it. So borrow it.
    headers = sorted(Path("/usr/lib").glob("llvm-*/lib/clang/*/include/omp.h"))
    if headers and not any(f"llvm-{release}" in header.parts for header in headers):
        folder = fresh(f"openmp-{release}")
        (folder / "omp.h").symlink_to(headers[-1])
        (folder / "libomp.so").symlink_to(headers[-1].parents[3] / "libomp.so")
        variables |= {"CPLUS_INCLUDE_PATH": str(folder), "LIBRARY_PATH": str(folder)}
    return machine_row(f"clang-{release}", **variables)


def arm_row() -> str:
    """extension_cpp, cross-compiled, and its kernel tests under qemu."""
    python, folder = arm.emulated_python(), copy_of("cpp", fresh("arm"))
    variables: dict[str, Any] = {
        "USE_CUDA": "0",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # ninja
        "PYTHONPATH": os.pathsep.join([str(folder / "src"), str(ROOT / "src")]),
        **dict.fromkeys(("CC", "CXX"), arm.COMPILER),
        **dict.fromkeys(("LDSHARED", "LDCXXSHARED"), f"{arm.COMPILER} -shared"),
    }
    run(*python, "setup.py", "build_ext", "--inplace", cwd=folder, **variables)
    code = "import platform, torch; print(platform.machine(), 'torch', torch.__version__)"
    machine = run(*python, "-c", code).strip()
    check = ["-p", "opwright.kernels.plugin", "--check-kernels=extension_cpp"]
    output = run(*python, "-m", "pytest", "-q", "-m", "kernel", *check, cwd=folder, **variables)
    command = [*python, "-m", "pytest", "-q", *KERNEL_TESTS, "tests/examples/cpp"]
    outputs = output, run(*command, cwd=ROOT, **variables)
    results = [text.splitlines()[-1].rpartition(" in ")[0] for text in outputs]
    return f"{machine} under qemu: {'; '.join(results)}"


def torchvision_row() -> str:
    """The audit on torchvision's native operators, which are sound and take boxes."""
    python = like_this_one()
    torch = f"torch=={metadata.version('torch')}"  # so that it gets the release that fits
    run(*UV, "pip", "install", "--python", python, torch, "torchvision")
    run(*UV, "pip", "install", "--python", python, "--no-deps", "--reinstall", ROOT)
    release = ask(python, "import torchvision; print(torchvision.__version__)")
    result = pytest(python, ROOT, "tests/audit/matrix_torchvision.py")
    run(*UV, "pip", "uninstall", "--python", python, "torchvision", "opwright")
    return f"{versions(python)}: torchvision {release}: {result}"


def ask(python: Path, code: str) -> str:
    return run(python, "-W", "ignore", "-c", code).splitlines()[-1]


def versions(python: Path) -> str:
    code = "import platform, importlib.metadata as m\n"
    return ask(
        python, code + "print('Python', platform.python_version(), 'torch', m.version('torch'))"
    )


ROWS: dict[str, Callable[[], str]] = {
    "wheel-2.11": lambda: wheel_row("2.11"),
    "wheel-2.13-cpu": lambda: wheel_row("2.13-cpu"),
    "wheel-2.16": lambda: wheel_row("2.16"),
    "source-2.11": lambda: source_row("2.11"),
    "source-2.16": lambda: source_row("2.16"),
    "isolated-pip": lambda: isolated_row("pip"),
    "isolated-uv": lambda: isolated_row("uv"),
    "pages-2.11": lambda: pages_row("2.11"),
    "site-2.16": lambda: site_row("2.16"),
    "exhaustive": lambda: machine_row("exhaustive", EXHAUSTIVE="1"),
    "gpu-no-nvcc": lambda: machine_row(
        "gpu-no-nvcc", PYTHONPATH=STAND_IN, STAND_IN="gpu", USE_CUDA="0", TRITON_INTERPRET="1"
    ),
    "old-gpu": lambda: machine_row("old-gpu", PYTHONPATH=STAND_IN, STAND_IN="old-gpu"),
    "old-driver": lambda: machine_row("old-driver", PYTHONPATH=STAND_IN, STAND_IN="old-driver"),
    "clang-16": lambda: clang_row(16),
    "clang-19": lambda: clang_row(19),
    "arm": arm_row,
    "torchvision": torchvision_row,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.matrix", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(ROWS)}")
    rows = parser.parse_args().rows or list(ROWS)
    if unknown := [row for row in rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. The rows are: {', '.join(ROWS)}")

    FOLDER.mkdir(parents=True, exist_ok=True)
    lines, failures = [], 0
    for row in rows:
        print(f"\n== {row}", flush=True)
        start = time.monotonic()
        try:
            result = f"ok      {ROWS[row]()}"
        except Failed as error:
            result, failures = f"FAILED  {error}", failures + 1
        lines.append(f"{row:15} {time.monotonic() - start:5.0f} s  {result}")
        print(lines[-1], flush=True)
    print("\n== Summary", *lines, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Builds the native sources of a project, for `emulate`."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from unittest import mock

from opwright.emulator.cuda import functions, library
from opwright.emulator.cuda.build import Build
from opwright.emulator.cuda.given_flags import preprocessor_flags
from opwright.emulator.cuda.operators import Service
from opwright.emulator.cuda.tokens import Code
from opwright.emulator.cuda.units import Source
from opwright.emulator.faults import BuildError


@contextlib.contextmanager
def serving(
    csrc: Path, flags: Sequence[str], namespaces: Sequence[str], module: str | None, on_cpu: bool
) -> Iterator[Counter[str]]:
    if not csrc.is_dir():
        raise FileNotFoundError(f"there is no folder {csrc}")
    name = f"-DTORCH_EXTENSION_NAME={(module or '_C').rpartition('.')[2]}"
    loaded, errors = _build(csrc, tuple(preprocessor_flags([name, *flags])), on_cpu, bool(module))
    failures = "\n".join(map(str, errors))
    if not loaded and (module or not namespaces):
        raise BuildError(failures or f"there is no .cu file in {csrc}")

    def refusal(name: str) -> Exception:
        if errors:
            return BuildError(f"{name} has no emulated CUDA kernel. {failures}")
        return NotImplementedError(
            f"{name} has no CUDA kernel in {csrc}, so it would fail on a GPU too. Its CPU kernel "
            "is not used in its place."
        )

    with contextlib.closing(Service(on_cpu)) as service, contextlib.ExitStack() as stack:
        if loaded:
            service.serve(loaded, with_cpu_kernels=False)
        ours = {name.partition("::")[0] for name in service.served} - {"aten"} | {*namespaces}
        if not (ours or service.served or module):
            raise BuildError(
                failures
                or f"{csrc} registers no CUDA kernel with PyTorch. If it defines a pybind11 "
                "module, pass that module's name as `module` (for `opwright emulate`, with "
                "--pybind NAME)."
            )
        service.refuse_others(ours, refusal)
        if errors and not namespaces:
            warnings.warn(f"Some of {csrc} is not emulated. {failures}", stacklevel=4)
        if loaded and module:
            # Some packages import theirs only so that it registers the operators.
            native = loaded.module if loaded.module_name else ModuleType(module)
            stack.callback(_swap_module, module, _swap_module(module, native))
            package, _, attribute = module.rpartition(".")
            if package in sys.modules:
                patch = mock.patch.object(sys.modules[package], attribute, native, create=True)
                stack.enter_context(patch)
        yield service.calls


def _swap_module(name: str, module: object) -> object:
    before = sys.modules.pop(name, None)
    if module:
        sys.modules[name] = module  # type: ignore[assignment]
    return before


def _build(
    csrc: Path, flags: tuple[str, ...], on_cpu: bool, is_module: bool
) -> tuple[library.Library | None, list[BaseException]]:
    """Build what can be built, so that one file that uses cuBLAS does not stop the others."""
    files = sorted(path for path in csrc.rglob("*") if path.is_file())
    cuda = [path for path in files if path.suffix == ".cu"]
    host = [path for path in files if path.suffix in (".cpp", ".cc", ".cxx")]
    # Bindings and registrations may lie in C++ files. Those in `cpu` are needed only by others, or
    # when we take the place of the module that has the CPU kernels.
    only_cpu = all("cpu" in path.relative_to(csrc).parts for path in host)
    if not cuda or (only_cpu and (on_cpu or not is_module)):
        host = []
    folders = [csrc, csrc / "include", csrc.parent / "include"]
    flags = ("-DUSE_CUDA", "-DWITH_CUDA", *flags, *(f"-I{f}" for f in folders if f.is_dir()))
    build = Build([Source(path, flags, on_cpu) for path in cuda + host], csrc)
    is_hopeless = is_module and any(_is_needed(each.path, cuda + host) for each in build.errors)
    objects = build.finish(stop_at_an_error=is_hopeless)
    errors: list[BaseException] = list(build.errors.values())
    try:
        return library.load(objects, csrc, on_cpu) if objects else None, errors
    except BuildError as error:
        return None, errors or [error]


def _is_needed(source: Path, files: list[Path]) -> bool:
    """Whether another file names a function that this one defines."""
    code, names = Code(source.read_text("utf-8-sig", "replace")), set()
    with contextlib.suppress(SyntaxError):
        defined = functions.host_functions(code, list(functions.declarations(code)))
        public = (
            each for each in defined if each.head.isdisjoint({"static", "inline", "__device__"})
        )
        names = {each.name for each in public if each.name != "main" and not each.name.isupper()}
    others = (Code(path.read_text("utf-8-sig", "replace")) for path in files if path != source)
    return any(token.text in names for code in others for token in code.tokens)


def registered_names(csrc: Path) -> list[str]:
    """The operators that the `.cu` files name in a call of `impl`. This compiles nothing."""
    names = []
    for path in sorted(csrc.rglob("*.cu")):
        code = Code(path.read_text("utf-8-sig", "replace"))
        calls = [i for i in range(len(code)) if code.reads(i, ".", "impl", "(")]
        names += [code[i + 3][1:-1].rpartition("::")[2] for i in calls if code[i + 3][:1] == '"']
    return names

"""Loads the reader's file, and runs its exercise's check.py on it."""

import ast
import contextlib
import linecache
import re
import runpy
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opwright.emulator import BuildError, KernelFault, load_kernels
from opwright.exercises.catalogue import Exercise
from opwright.exercises.judging import Wrong

SECONDS = 60


class _TooLong(BaseException):
    """The audit must not take it for an error of the operator's."""


def check(exercise: Exercise, path: Path) -> tuple[bool, str]:
    """Return whether the file is right, and either what was checked or what is wrong."""
    judge = runpy.run_path(str(exercise.stub.with_name("check.py")))["check"]
    try:
        solution = _kernels(path) if path.suffix == ".cu" else None
        with _time_limit():
            torch.manual_seed(0)
            return True, judge(solution or _module(exercise, path))
    except (Wrong, BuildError, KernelFault) as error:
        return False, "\n".join([str(error), *getattr(error, "__notes__", ())])
    except _TooLong:
        return False, f"It was still running after {SECONDS} seconds. Does a loop never end?"
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = traceback.format_list([frame for frame in frames if frame.filename == str(path)])
        return False, "".join([*own, *traceback.format_exception_only(error)]).rstrip()


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _TooLong

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def _kernels(path: Path) -> Any:
    if re.search(rb'(?m)^\s*#\s*include\s*[<"](torch|ATen|c10)/', path.read_bytes()):
        raise Wrong("It includes a header of PyTorch's. Write the kernel yourself, in plain CUDA.")
    return load_kernels(path)


def _module(exercise: Exercise, path: Path) -> ModuleType:
    tree = ast.parse(path.read_bytes(), str(path))
    for node in _own_work(tree, exercise.operator):
        name = getattr(node, "attr", None) or (node.name if isinstance(node, ast.alias) else None)
        if name in exercise.forbidden:
            raise Wrong(
                f"Line {node.lineno} uses PyTorch's own `{name}`, which does the task for you. "
                "With a kernel of your own there is no such function, so do without it."
            )
    linecache.checkcache()  # Triton reads a kernel's text through it
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(tree, str(path), "exec"), vars(module))
    if name := exercise.operator:
        if not isinstance(getattr(module, name, None), torch.library.CustomOpDef):
            raise Wrong(f"`{name}` is no operator. Keep its `torch.library.custom_op` decorator.")
        if _kernel(tree, name) != _kernel(ast.parse(exercise.stub.read_bytes()), name):
            raise Wrong(
                f"The kernel of `{name}` has changed. Put it back, and write only its rules."
            )
    return module


def _own_work(node: Any, operator: str) -> Iterator[Any]:
    """The syntax outside the given kernel, and outside Triton kernels, where PyTorch cannot run."""
    is_triton = any("jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))
    if isinstance(node, ast.FunctionDef) and (node.name == operator or is_triton):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _own_work(child, operator)


def _kernel(tree: Any, name: str) -> list[object]:
    """All that could give this operator a kernel."""
    found: list[object] = []
    node: Any
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            found += map(ast.dump, node.body[ast.get_docstring(node) is not None :])
        is_rebound = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if getattr(node, "attr", "") in ("register_kernel", "impl") or (
            is_rebound and node.id == name
        ):
            found.append(node)
    return found

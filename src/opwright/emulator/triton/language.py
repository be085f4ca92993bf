"""Makes a Python function of a kernel's source that means what it means to Triton's compiler.

Triton's own rewrite loses closures, adds names to the kernel's module, takes `and` between two
masks for Python's, and counts a loop in Python integers, which have no `.to` and never wrap.
"""

import ast
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import triton.language as tl
from triton.language.extra import libdevice as any_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.interpreter import interpreter_semantic as semantic

from opwright.emulator.state import STATE, CutShort

LEAST_ACCESSES = 256  # what one load or store counts as, since a smaller one takes as long
_THIS_MODULE = "_opwright_"  # its name in the rewritten source


def as_jit(kernel: Any) -> Any:
    """The JITFunction that `triton.jit` makes when TRITON_INTERPRET is not set."""
    if not isinstance(kernel, InterpretedFunction):
        return kernel
    if "_as_jit" not in vars(kernel):
        kernel._as_jit = JITFunction(kernel.fn, **kernel.kwargs)
    return kernel._as_jit


def install(stack: ExitStack) -> None:
    """For the length of one launch, a jit function can be called, also as a tensor's method."""
    functions: dict[Any, Callable[..., Any]] = {}

    def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kernel.fn not in functions:
            functions[kernel.fn] = _function(as_jit(kernel))
        return functions[kernel.fn](*args, **kwargs)

    def bind(kernel: Any, instance: Any, owner: Any = None) -> Any:
        return kernel if instance is None else types.MethodType(kernel, instance)

    for kind in (JITFunction, InterpretedFunction):
        stack.enter_context(mock.patch.multiple(kind, __call__=call, __get__=bind, create=True))
    for module in (tl, tl.core):
        stack.enter_context(mock.patch.object(module, "range", _range))
    stack.enter_context(mock.patch.object(tl.tensor, "__index__", _index, create=True))


def _index(x: Any) -> int:
    """Triton 3.6 has one that fails with NumPy 2.4 and later."""
    return int(x.handle.data.item())


def source_lines() -> str:
    """Where the running kernel is, from the innermost of the user's functions outwards."""
    lines, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        scope = frame.f_globals
        if _THIS_MODULE in scope and not scope.get("__name__", "").startswith("triton."):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    return ", called from ".join(lines)


def _function(kernel: Any) -> Callable[..., Any]:
    fn = kernel.fn
    first = next(i for i, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    code = _compile(kernel.src, fn.__code__.co_filename, kernel.starting_line_number + first)
    scope = {**kernel.get_capture_scope(), _THIS_MODULE: sys.modules[__name__]}
    function = types.FunctionType(code, scope, fn.__name__, fn.__defaults__)
    function.__kwdefaults__ = fn.__kwdefaults__
    return function


@functools.lru_cache(maxsize=1024)
def _compile(source: str, file: str, line: int) -> types.CodeType:
    tree = ast.fix_missing_locations(_Rewrite().visit(ast.parse(source)))
    module = compile(ast.increment_lineno(tree, line - 1), file, "exec")
    return [value for value in module.co_consts if isinstance(value, types.CodeType)][-1]


class _Rewrite(ast.NodeTransformer):
    """Inserts calls of the functions below."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        unpacks = isinstance(node.targets[0], ast.Tuple)
        node.value = _call("assigned", self.visit(node.value), ast.Constant(unpacks))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("callee", node.func)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_parameters, self.visit(value)) for value in node.values]
        call = _call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands)
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node


def _call(name: str, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_THIS_MODULE, ast.Load()), name, ast.Load())
    return ast.Call(function, list(args), [])


def assigned(value: Any, unpacks: bool) -> Any:
    """A number becomes a tensor when it is assigned to a name that is not a constexpr."""
    if unpacks:
        return [assigned(item, False) for item in value]
    return semantic.to_tensor(value, False)


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`: elementwise between tensors, and cut short only by a constant."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = semantic.logical_and if is_and else semantic.logical_or
    return functools.reduce(combine, tensors) if tensors else value


def negated(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def callee(function: Any) -> Any:
    """What a call in a kernel calls."""
    if function is range:
        return _range
    if function is min or function is max:
        return functools.partial(_extreme, function)
    if not inspect.isfunction(function):
        return function
    if function.__module__ == any_libdevice.__name__:  # these have no body
        function = getattr(cuda_libdevice, function.__name__)
    if tl.core.is_builtin(function):  # the interpreter knows only those in its own modules
        return functools.partial(function, _semantic=semantic)
    return function


def _extreme(builtin: Callable[..., Any], *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return builtin(*values)
    pairwise = tl.minimum if builtin is min else tl.maximum
    return functools.reduce(functools.partial(pairwise, **options), values)


def _range(
    arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **more: Any
) -> Iterator[Any]:
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    tensors = [semantic.to_tensor(x) for x in (*bounds, 1 if step is None else step)]
    dtype = functools.reduce(semantic.integer_promote_impl, (t.dtype for t in tensors))
    turns = range(*tensors)
    is_too_long = 0 < STATE.most_accesses < LEAST_ACCESSES * len(turns)
    yield from (semantic.scalar_constant(i, dtype) for i in (turns[-1:] if is_too_long else turns))
    if is_too_long:
        raise CutShort

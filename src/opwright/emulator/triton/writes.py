"""Finds the arguments that a kernel may write to, from its source.

PyTorch compiles a kernel for the current GPU to learn this. Here each name is followed back to the
parameters that it was computed from. In doubt, a parameter counts as written.
"""

import ast
from collections import defaultdict
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from opwright.emulator.triton.language import as_jit


def written(kernel: Any, callers: tuple[Any, ...] = ()) -> set[str]:
    kernel = as_jit(kernel)
    if kernel.fn in callers:
        return set(kernel.arg_names)
    nodes = list(ast.walk(kernel.parse()))
    origins = _Origins(kernel.arg_names, nodes)
    scope, found = kernel.get_capture_scope(), set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, callee = _name(call), _look_up(call.func, scope)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        is_method = isinstance(call.func, ast.Attribute) and callee is None
        if isinstance(callee, JITFunction | InterpretedFunction):
            if any(isinstance(arg, ast.Starred) for arg in call.args):
                found |= origins.of(call)
            given = dict(zip(callee.arg_names, call.args, strict=False)) | keywords
            for parameter in written(callee, (*callers, kernel.fn)) & given.keys():
                found |= origins.of(given[parameter])
        elif name.startswith(("store", "atomic_", "scatter")):
            pointer = call.func if is_method else (call.args or [keywords.get("pointer", call)])[0]
            found |= origins.of(pointer)
        elif name == "inline_asm_elementwise" or origins.is_local(call.func):
            found |= origins.of(call)
    return found - {p.name for p in kernel.params if p.is_const or p.is_constexpr}


class _Origins:
    def __init__(self, parameters: list[str], nodes: list[ast.AST]) -> None:
        self._names = defaultdict(set, {name: {name} for name in parameters})
        flows = [flow for node in nodes for flow in _flows(node)]
        for _ in flows:  # a loop can carry a pointer back to an earlier line
            before = sum(map(len, self._names.values()))
            for name, value in flows:
                self._names[name] |= self.of(value)
            if before == sum(map(len, self._names.values())):
                break

    def is_local(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self._names

    def of(self, node: ast.AST) -> set[str]:
        """The parameters that an expression may point into."""
        if isinstance(node, ast.Name):
            return set(self._names.get(node.id, ()))
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
            return set()
        if isinstance(node, ast.Call) and _name(node).startswith(("load", "atomic_")):
            return set()
        if isinstance(node, ast.Compare):
            return set()
        return set().union(*map(self.of, ast.iter_child_nodes(node)))


def _flows(node: ast.AST) -> list[tuple[str, ast.AST]]:
    """Each name that a node assigns, with the expression that it gets."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = list(zip(targets, values, strict=True))
        case (
            ast.Assign([target], value)
            | ast.AugAssign(target, _, value)
            | ast.AnnAssign(target, _, ast.expr() as value)
            | ast.comprehension(target, value)
        ):
            pairs = [(target, value)]
        case _:
            pairs = []
    return [(n.id, v) for t, v in pairs for n in ast.walk(t) if isinstance(n, ast.Name)]


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _look_up(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _look_up(node.value, scope)
        return None if owner is None else getattr(owner, node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None

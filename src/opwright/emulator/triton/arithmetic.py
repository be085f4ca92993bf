"""TTIR's elementwise operations, as functions of NumPy arrays."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.emulator.triton import libdevice
from opwright.emulator.triton.floats import decode, encode, is_narrow, storage
from opwright.emulator.triton.ttir import Operation

Function = Callable[..., Any]


def _without_sign(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


def _unsigned(function: Function) -> Function:
    return lambda x, y: function(_without_sign(x), _without_sign(y)).view(x.dtype)


def _high_half(x: Any, y: Any) -> Any:
    wide = np.uint64 if x.itemsize < 8 else object
    product = np.asarray(x).astype(wide) * np.asarray(y).astype(wide)
    return np.asarray(product // 2 ** (8 * x.itemsize)).astype(x.dtype)


def _fused(x: Any, y: Any, z: Any) -> Any:
    return x.astype(np.float64) * y + z


# By the name without its dialect. These give the type that they get.
BINARY: dict[str, Function] = {
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("subi", "subf"), operator.sub),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    **dict.fromkeys(("divf", "precise_divf"), operator.truediv),
    **dict.fromkeys(("remsi", "remf"), np.fmod),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,  # toward zero
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": _unsigned(operator.rshift),
    "divui": _unsigned(operator.floordiv),
    "remui": _unsigned(operator.mod),
    "minui": _unsigned(np.minimum),
    "maxui": _unsigned(np.maximum),
    "mulhiui": _unsigned(_high_half),
}
_UNARY: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("ceil", "floor", "cos", "sin", "sqrt")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2")},
    **dict.fromkeys(("absi", "absf"), np.abs),
    "negf": operator.neg,
    "precise_sqrt": np.sqrt,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
}
_CASTS = "extsi extui trunci extf truncf sitofp uitofp fptosi fptoui fp_to_fp"


def elementwise(op: Operation) -> Function | None:
    """Return what computes this operation, or None if it is of another kind."""
    name, result = op.name.partition(".")[2], op.results[0].element
    if name == "select":
        return lambda condition, x, y: (
            np.where(condition, x, y) if condition.ndim else x if condition else y
        )
    if name in ("bitcast", "int_to_ptr", "ptr_to_int"):
        is_address = op.results[0].is_pointer or op.operands[0].is_pointer
        return operator.methodcaller("view", np.int64 if is_address else storage(result))
    if name == "addptr":
        width = np.int64(storage(result).itemsize)
        return lambda pointer, offset: pointer + offset.astype(np.int64) * width
    if result == "i1" and name in ("addi", "subi"):
        return operator.xor
    exact = BINARY.get(name) or _UNARY.get(name) or (name[:3] == "cmp" and _comparison(op))
    elements = [operand.element for operand in op.operands]
    if exact and not is_narrow(elements[0]):
        return exact
    if not (function := exact or _inexact(name, op)):
        return None
    toward_zero = op.attribute("rounding") == "rtz"
    return lambda *xs: encode(function(*map(decode, xs, elements)), result, toward_zero)


def _inexact(name: str, op: Operation) -> Function | None:
    """A function whose result has yet to be rounded to its type."""
    if name in ("extui", "uitofp"):
        return _without_sign
    if name in ("extsi", "sitofp") and op.operands[0].element == "i1":
        return lambda x: -x.astype(np.int8)
    if name == "trunci" and op.results[0].element == "i1":
        return lambda x: x & 1
    if name in ("fptosi", "fptoui"):
        return functools.partial(_saturated, storage(op.results[0].element), name == "fptosi")
    if name in _CASTS.split():
        return lambda x: x
    if name == "clampf":
        ignores_nan = op.attribute("propagateNan") == "none"
        larger, smaller = (np.fmax, np.fmin) if ignores_nan else (np.maximum, np.minimum)
        return lambda x, low, high: smaller(larger(x, low), high)
    if name in ("extern_elementwise", "erf"):
        return functools.partial(libdevice.compute, op.attribute("symbol") or "__nv_erf")
    return _fused if name == "fma" else None


def _saturated(dtype: Any, is_signed: bool, x: Any) -> Any:
    """A GPU converts to at least 32 bits, clamps to their range, and makes 0 of a NaN."""
    limits = np.iinfo(f"{'i' if is_signed else 'u'}{max(dtype.itemsize, 4)}")
    x = np.maximum(np.nan_to_num(x.astype(np.float64)), limits.min)
    return np.where(x >= limits.max, np.array(limits.max, limits.dtype), x.astype(limits.dtype))


def _comparison(op: Operation) -> Function:
    predicate = re.findall(r"\w+", op.text)[0]  # such as `slt`, `une` or `eq`
    compare: Function = getattr(operator, predicate[-2:], lambda x, y: (x == x) & (y == y))
    if op.name == "arith.cmpi":
        return (
            (lambda x, y: compare(_without_sign(x), _without_sign(y)))
            if predicate[0] == "u"
            else compare
        )
    if predicate == "one":
        return lambda x, y: (x < y) | (x > y)
    if predicate == "uno":
        return lambda x, y: (x != x) | (y != y)
    # A `u` means that the answer is yes for a NaN.
    return (lambda x, y: compare(x, y) | (x != x) | (y != y)) if predicate[0] == "u" else compare


def constant(op: Operation) -> Any:
    """The value of an operation that has no operands, or None if it has to be computed."""
    if op.name == "tt.make_range":
        return np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)
    if op.name not in ("arith.constant", "ub.poison"):
        return None
    element = op.results[0].element
    dtype = np.dtype(np.int64) if op.results[0].is_pointer else storage(element)
    text = "0" if op.name == "ub.poison" else re.findall(r"^ (?:dense<)?([^ >]+)", op.text)[0]
    if element == "i1":
        return np.bool_(text == "true")
    if text.startswith("0x") or dtype.kind == "i":
        bits = int(text, 0) % 2 ** (8 * dtype.itemsize)
        return np.array(bits, f"u{dtype.itemsize}").view(dtype)[()]
    return np.asarray(encode(np.float64(text), element))[()]

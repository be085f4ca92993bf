"""TTIR's operations on whole blocks, as functions of NumPy arrays.

A value need only broadcast to its block's shape: it has either no axes, or all of them. So a splat
or a broadcast costs nothing, and `full` expands a value for the operations that need it.
"""

import functools
import re
from typing import Any

import numpy as np

from opwright.emulator.triton.arithmetic import Function
from opwright.emulator.triton.floats import decode, encode, storage, to_tf32
from opwright.emulator.triton.ttir import Operation

_FORMATS = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "bf16": "bf16", "fp16": "f16"}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


def full(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


def rounds_to_tf32(op: Operation) -> bool:
    return op.attribute("inputPrecision") == "tf32" and op.operands[0].element == "f32"


def on_blocks(op: Operation) -> Function | None:
    """Return what computes this operation. It gets the function of its region, if any, last."""
    if op.name == "tt.expand_dims":
        index = (*[slice(None)] * int(op.attribute("axis")), None)
        return lambda x: x[index] if x.ndim else x
    if not (function := _on_full_blocks(op)):
        return None
    shapes, count = [operand.shape for operand in op.operands], len(op.operands)
    return lambda *xs: function(*map(full, xs, shapes), *xs[count:])


def _on_full_blocks(op: Operation) -> Function | None:
    shape, axis = op.results[0].shape, int(op.attribute("axis") or 0)
    order = [*map(int, re.findall(r"\b\d+", op.attribute("order")))]
    functions: dict[str, Function] = {
        "tt.reshape": lambda x: x.reshape(shape),
        "tt.unsplat": lambda x: x.reshape(())[()],
        "tt.trans": lambda x: x.transpose(order),
        "tt.cat": lambda x, y: np.concatenate([x, y]),
        "tt.join": lambda x, y: np.stack([x, y], -1),
        "tt.split": lambda x: (x[..., 0], x[..., 1]),
        "tt.gather": lambda x, index: np.take_along_axis(x, index, axis),
        "tt.histogram": functools.partial(_histogram, *shape[:1]),
        "tt.dot": functools.partial(_dot, op, op.name == "tt.dot" and rounds_to_tf32(op)),
        "tt.dot_scaled": functools.partial(_dot_scaled, op),
        "tt.reduce": functools.partial(_reduce, axis),
        "tt.scan": functools.partial(_scan, axis, op.attribute("reverse") == "true"),
    }
    if op.attribute("pack") == "1":
        functions["tt.map_elementwise"] = lambda *xs: _unpacked(xs[-1](*xs[:-1]))
    return functions.get(op.name)


def one_by_one(region: Function, elements: list[str]) -> Function:
    """A region that branches cannot take whole arrays."""

    def apply(*xs: Any) -> list[Any]:
        xs = np.broadcast_arrays(*xs)
        results = zip(*map(region, *(x.flat for x in xs)), strict=True)
        pairs = zip(results, elements, strict=True)
        return [np.array(values, storage(e)).reshape(xs[0].shape) for values, e in pairs]

    return apply


def _unpacked(results: Any) -> Any:
    return results[0] if len(results) == 1 else results


def _reduce(axis: int, *arguments: Any) -> Any:
    """Combine neighbours, and then neighbouring pairs. Every size is a power of two."""
    *xs, combine = arguments
    order = (axis, *range(axis), *range(axis + 1, xs[0].ndim))
    xs = [x.transpose(order).copy() for x in xs] if axis else xs
    while len(xs[0]) > 1:
        evens = [x[::2] for x in xs]
        xs = [full(x, evens[0].shape) for x in combine(*evens, *[x[1::2] for x in xs])]
    return _unpacked([x[0] for x in xs])


def _scan(axis: int, is_reversed: bool, *arguments: Any) -> Any:
    *xs, combine = arguments
    order = slice(None, None, -1 if is_reversed else 1)
    xs, step = [np.moveaxis(x, axis, 0)[order].copy() for x in xs], 1
    while step < len(xs[0]):
        later = combine(*[x[:-step].copy() for x in xs], *[x[step:].copy() for x in xs])
        for x, combined in zip(xs, later, strict=True):
            x[step:] = combined
        step *= 2
    return _unpacked([np.moveaxis(x[order], 0, axis) for x in xs])


def _histogram(bins: int, x: Any, mask: Any = True) -> Any:
    return np.bincount(x[mask & (x >= 0) & (x < bins)], minlength=bins).astype(np.int32)


def _dot(op: Operation, is_tf32: bool, a: Any, b: Any, start: Any) -> Any:
    a, b, start = map(decode, (a, b, start), (operand.element for operand in op.operands))
    if is_tf32:
        a, b = to_tf32(a), to_tf32(b)
    wide = np.float32 if start.dtype == np.float16 else start.dtype
    return encode(a.astype(wide) @ b.astype(wide) + start, op.results[0].element)


def _dot_scaled(op: Operation, *operands: Any) -> Any:
    rest, matrices = zip(operands, (each.element for each in op.operands), strict=True), []
    for side, text in zip(("lhs", "rhs"), op.text.split(","), strict=False):
        (x, _), kind = next(rest), op.attribute(side)
        x = x if side == "lhs" else x.swapaxes(-1, -2)  # so that the sum is over the last axis
        if kind == "e2m1":  # two in each byte
            along = -2 if op.attribute(f"{side}_k_pack") == "false" else -1
            x = x.swapaxes(along, -1).view(np.uint8)
            x = _E2M1[np.stack([x & 15, x >> 4], -1)].reshape(*x.shape[:-1], -1).swapaxes(along, -1)
        else:
            x = decode(x.view(storage(_FORMATS[kind])), _FORMATS[kind]).astype(np.float32)
        if " scale " in text:
            scale, element = next(rest)
            if element == "i8":  # an exponent alone
                bits = scale.view(np.uint8)
                scale = np.where(bits == 255, np.nan, np.exp2(bits - 127.0))
            x = x * np.repeat(decode(scale, element), x.shape[-1] // scale.shape[-1], -1)
        matrices.append(x)
    return (matrices[0] @ matrices[1].swapaxes(-1, -2) + operands[-1]).astype(np.float32)

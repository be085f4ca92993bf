"""The interpreter's operations, with each access checked and with narrow floats computed."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as _memory
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from opwright.emulator.triton import libdevice
from opwright.emulator.triton.bounds import Bounds, Pointer, spans_of
from opwright.emulator.triton.floats import decode, encode, is_narrow
from opwright.emulator.triton.language import source_lines

_ONE = np.ones(1, bool)  # the mask of a single lane


def install(stack: ExitStack, bounds: Bounds) -> None:
    # All of the interpreter refers to this one object, so it is its class that changes.
    stack.callback(setattr, interpreter_builder, "__class__", type(interpreter_builder))
    interpreter_builder.__class__ = Builder
    stack.enter_context(mock.patch.object(interpreter_builder, "bounds", bounds, create=True))
    reductions = [(interpreter.ReduceOps, "sum"), (interpreter.ReduceOps, "min_max")]
    scans = [(interpreter.ScanOps, "cumsum"), (interpreter.ScanOps, "cumprod")]
    for ops, name in reductions + scans:
        method = functools.partialmethod(_in_float32, getattr(ops, name))
        stack.enter_context(mock.patch.object(ops, name, method))
    name = "_mxfp_value_handle_to_float32"  # for tl.dot_scaled
    if convert := getattr(interpreter, name, None):
        operand = functools.partial(_scaled_operand, convert)
        stack.enter_context(mock.patch.object(interpreter, name, operand))


def _in_float32(ops: Any, method: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_narrow(x.dtype):
        return method(ops, x, *args, **kwargs)
    result = method(ops, x.to(tl.float32), *args, **kwargs)
    if isinstance(result, tl.tensor):
        return result.to(x.dtype)
    return [result[0].to(x.dtype), *result[1:]]  # after the values come their indices


def _scaled_operand(convert: Callable[..., Any], x: Any) -> Any:
    return decode(x).astype(np.float32) if x.dtype.is_floating() else convert(x)


def _from_either(result: Any, *sources: Any) -> Any:
    """A pointer that was picked from several may point into the tensor of any of them."""
    if result.dtype.is_ptr():
        spans = [spans_of(source) for source in sources]
        union = tuple(dict.fromkeys(sum(spans, ()))) if all(spans) else ()
        result.dtype = Pointer(result.dtype, union)
    return result


class Builder(InterpreterBuilder):
    bounds: Bounds

    # Memory. Loads and stores with no mask, through block pointers or descriptors end up here too.

    def create_masked_load(self, ptrs: Any, mask: Any, other: Any, *args: Any, **kw: Any) -> Any:
        self.bounds.check("a load", ptrs, mask, self.grid_idx)
        return super().create_masked_load(ptrs, mask, other, *args, **kw)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *args: Any) -> Any:
        self.bounds.check("a store", ptrs, mask, self.grid_idx)
        return super().create_masked_store(ptrs, value, mask, *args)

    def create_atomic_cas(self, ptrs: Any, *args: Any) -> Any:
        self.bounds.check("an atomic", ptrs, None, self.grid_idx)
        return super().create_atomic_cas(ptrs, *args)

    def create_atomic_rmw(self, op: Any, ptrs: Any, value: Any, mask: Any, *args: Any) -> Any:
        self.bounds.check("an atomic", ptrs, mask, self.grid_idx)
        if not is_narrow(value.dtype):
            return super().create_atomic_rmw(op, ptrs, value, mask, *args)
        if op != ir.ATOMIC_OP.FADD:
            raise NotImplementedError(f"of the atomics on {value.dtype}, only add is emulated")
        before = np.zeros(ptrs.data.shape, value.data.dtype)
        for lane in np.flatnonzero(mask.data):  # one at a time, since two may share an address
            ptr, addend = (TensorHandle(x.data.flat[[lane]], x.dtype) for x in (ptrs, value))
            old = TensorHandle(_memory.load(ptr.data, _ONE, addend.data, before.dtype), value.dtype)
            _memory.store(ptr.data, self.create_fadd(old, addend).data, _ONE)
            before.flat[lane] = old.data[0]
        return TensorHandle(before, value.dtype)

    def create_descriptor_load(self, desc: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
        ptrs, mask = desc.materialize_pointers(indices)
        return self._padded_load(ptrs, mask, desc.padding)

    def create_tensor_pointer_load(self, ptr: Any, checked: Any, padding: Any, *args: Any) -> Any:
        ptrs, mask = ptr.materialize_pointers(checked)  # later Tritons use plain loads for this
        return self._padded_load(ptrs, mask, padding)

    def _padded_load(self, ptrs: Any, mask: Any, padding: Any) -> Any:
        mask = mask if isinstance(mask, TensorHandle) else TensorHandle(mask, tl.int1)
        self.bounds.check("a load", ptrs, mask, self.grid_idx)
        filler = np.full(mask.data.shape, np.nan if padding == ir.PADDING_OPTION.PAD_NAN else 0)
        other = encode(filler, ptrs.get_element_ty())
        data = _memory.load(ptrs.data, mask.data, other.data, other.data.dtype)
        return TensorHandle(data, other.dtype)

    # Pointers that get a new type.

    def create_bitcast(self, x: Any, dtype: Any) -> Any:
        return _from_either(super().create_bitcast(x, dtype), x)

    def create_select(self, condition: Any, x: Any, y: Any) -> Any:
        return _from_either(super().create_select(condition, x, y), x, y)

    def create_join(self, x: Any, y: Any) -> Any:
        return _from_either(super().create_join(x, y), x, y)

    def create_cat(self, x: Any, y: Any) -> Any:
        return _from_either(super().create_cat(x, y), x, y)

    # Numbers.

    def get_bf16(self, value: float) -> Any:
        return encode(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, x: Any, dtype: Any) -> Any:
        return encode(decode(x), dtype.scalar)

    def create_fp_to_fp(self, x: Any, dtype: Any, rounding: Any) -> Any:
        return encode(decode(x), dtype.scalar, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def unary_op(self, x: Any, op: Any) -> Any:
        return encode(op(decode(x)), x.dtype.scalar)

    def binary_op(self, x: Any, y: Any, op: Any) -> Any:
        result = op(decode(x), decode(y))
        if result.dtype == bool:  # the interpreter would give a comparison the type of `x`
            return TensorHandle(result, tl.int1)
        if is_narrow(x.dtype):
            return encode(result, x.dtype.scalar)
        return super().binary_op(x, y, lambda x, y: result)

    def create_minnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmin)

    def create_maxnumf(self, x: Any, y: Any) -> Any:
        return self.binary_op(x, y, np.fmax)

    def create_clampf(self, x: Any, low: Any, high: Any, nans: Any) -> Any:
        if nans == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        if not z.dtype.scalar.is_floating():
            return super().create_fma(x, y, z)
        return encode(decode(x).astype(np.float64) * decode(y) + decode(z), z.dtype.scalar)

    def create_dot(self, x: Any, y: Any, accumulator: Any, *args: Any) -> Any:
        start = decode(accumulator)
        wide = np.float32 if start.dtype == np.float16 else start.dtype
        product = decode(x).astype(wide) @ decode(y).astype(wide)
        return encode(product + start, accumulator.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: Any, dtype: Any, is_pure: bool
    ) -> Any:
        return encode(libdevice.compute(symbol, [decode(x) for x in args]), dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            raise AssertionError(
                f"kernel {self.bounds.kernel} stopped: program {self.grid_idx}: device-side assert "
                f"triggered at {source_lines()}: {message}"
            )

    def create_print(self, prefix: str, as_hex: bool, values: Any, is_signed: Any) -> None:
        if not as_hex:
            values = [self.cast_impl(x, tl.float32) if is_narrow(x.dtype) else x for x in values]
        super().create_print(prefix, as_hex, values, is_signed)

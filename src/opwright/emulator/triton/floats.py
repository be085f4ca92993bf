"""bfloat16 and float8, which NumPy lacks. The interpreter holds their bits in unsigned integers."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import TensorHandle

from opwright.emulator.triton.shortcuts import numpy_dtype

# The bits of the largest finite number. The next code is infinity, where the format has one.
_LARGEST = {"fp8e4nv": 0x7E, "fp8e5": 0x7B, "bf16": 0x7F7F, "fp16": 0x7BFF, "fp32": 0x7F7FFFFF}


def is_narrow(dtype: Any) -> bool:
    return bool(dtype.scalar.is_bf16() or dtype.scalar.is_fp8())


def _require(dtype: Any) -> None:
    if dtype.name not in _LARGEST:
        raise NotImplementedError(
            f"{dtype} can be loaded and stored, but computing with it is not emulated. "
            "Of the 8-bit floats, float8_e4m3fn and float8_e5m2 are."
        )


def decode(handle: Any) -> Any:
    """The numbers of a handle, as an array that NumPy can compute with."""
    dtype, bits = handle.dtype.scalar, handle.data
    if not is_narrow(dtype):
        return bits
    _require(dtype)
    if dtype.is_bf16():
        return (bits.astype(np.uint32) << 16).view(np.float32)
    bits = bits.astype(np.uint16)
    if dtype.is_fp8e5():
        return (bits << 8).view(np.float16).astype(np.float32)
    # Move the fields to where float16 has them. Its exponent's bias is greater by 8.
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), half.astype(np.float32) * 2**8)


def encode(values: Any, dtype: Any, toward_zero: bool = False) -> Any:
    """A handle of `values`, rounded once: to the nearest, and to even on a tie."""
    storage = numpy_dtype(dtype)
    if not (is_narrow(dtype) or toward_zero):
        return TensorHandle(values.astype(storage), dtype)
    _require(dtype)
    values = values.astype(np.float64)
    size = np.nan_to_num(np.abs(values))
    digits, lowest = dtype.fp_mantissa_width, 1 - dtype.exponent_bias
    exponent = np.frexp(np.maximum(size, 2.0**lowest))[1].astype(np.int64) - 1
    steps = (np.trunc if toward_zero else np.rint)(np.ldexp(size, digits - exponent))
    code = ((exponent - lowest) << digits) + steps.astype(np.int64)  # a carry lands in the exponent

    largest, sign = _LARGEST[dtype.name], 1 << dtype.primitive_bitwidth - 1
    if dtype.is_fp8():  # NVIDIA's conversions saturate, where torch's give infinity or NaN
        code = np.minimum(code, largest)
    else:
        code = np.minimum(code, largest + (np.isinf(values) | (not toward_zero)))
    code = np.where(np.isnan(values), sign - 1, code + sign * np.signbit(values))
    return TensorHandle(code.astype(f"u{storage.itemsize}").view(storage), dtype)

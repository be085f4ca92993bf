"""TTIR's types in NumPy. It lacks bfloat16 and float8, so their bits are held as integers."""

from typing import Any

import numpy as np

# For each format: its digits after the point, its exponent's bias, and the bits of its largest
# finite number. The next code is infinity, where the format has one.
_FORMATS = {
    "f8E4M3FN": (3, 7, 0x7E),
    "f8E5M2": (2, 15, 0x7B),
    "bf16": (7, 127, 0x7F7F),
    "f16": (10, 15, 0x7BFF),
    "f32": (23, 127, 0x7F7FFFFF),
}


def is_narrow(element: str) -> bool:
    return element.startswith(("bf16", "f8"))


def storage(element: str) -> Any:
    """TTIR's integers have no sign. They are held as signed ones."""
    if is_narrow(element):
        return np.dtype(np.uint16 if element == "bf16" else np.uint8)
    return np.dtype(bool if element == "i1" else f"{element[0]}{int(element[1:]) // 8}")


def decode(bits: Any, element: str) -> Any:
    """The numbers of this type, as an array that NumPy can compute with."""
    if not is_narrow(element):
        return bits
    if element == "bf16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    bits = bits.astype(np.uint16)
    if element == "f8E5M2":
        return (bits << np.uint16(8)).view(np.float16).astype(np.float32)
    # Move the fields to where float16 has them. Its exponent's bias is greater by 8.
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).astype(np.uint16).view(np.float16)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), half.astype(np.float32) * 2**8)


def encode(values: Any, element: str, toward_zero: bool = False) -> Any:
    """`values` in this type, rounded once: to the nearest, and to even on a tie."""
    dtype = storage(element)
    if not (is_narrow(element) or toward_zero):
        return values.astype(dtype)
    values, (digits, bias, largest) = values.astype(np.float64), _FORMATS[element]
    size, lowest = np.nan_to_num(np.abs(values)), 1 - bias
    exponent = np.frexp(np.maximum(size, 2.0**lowest))[1].astype(np.int64) - 1
    steps = (np.trunc if toward_zero else np.rint)(np.ldexp(size, digits - exponent))
    code = ((exponent - lowest) << digits) + steps.astype(np.int64)  # a carry lands in the exponent

    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.itemsize == 1:  # NVIDIA's conversions saturate, where torch's give infinity or NaN
        code = np.minimum(code, largest)
    else:
        code = np.minimum(code, largest + (np.isinf(values) | (not toward_zero)))
    code = np.where(np.isnan(values), sign - 1, code + sign * np.signbit(values))
    return code.astype(f"u{dtype.itemsize}").view(dtype)


def to_tf32(values: Any) -> Any:
    """A tensor core ignores the last 13 bits of a float32, and Triton does not round it first."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)

"""Checks the arguments of a bare kernel against its parameters, and turns them into bytes."""

import math
import numbers
import re
import struct
from dataclasses import dataclass
from typing import Any

import torch

from opwright import internals
from opwright.emulator.state import STATE

# CUDA's own types. A vector type, such as float4, takes a tensor of its elements.
_CUDAS = {"__half": "float16", "__nv_bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_CUDAS |= {"char": "int8", "short": "int16", "int": "int32", "long": "int64", "longlong": "int64"}
_CUDAS |= {f"u{name}": f"u{dtype}" for name, dtype in _CUDAS.items() if dtype.startswith("int")}
_CUDAS |= {"__nv_fp8_e4m3": "float8_e4m3fn", "__nv_fp8_e5m2": "float8_e5m2"}
_CUDAS |= {"c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_CUDAS_TYPE = re.compile(f"({'|'.join(_CUDAS)})[1-4]?")


@dataclass(frozen=True)
class Parameter:
    kernel: str
    name: str
    is_pointer: bool
    type: str  # in torch's words, or as in C++ if torch has none for it
    dtype: torch.dtype | None

    @classmethod
    def all_of(cls, kernel: str, names: str, types: str) -> tuple["Parameter", ...]:
        """`types` is from include/opwright/bare.h."""
        found, given = [], names.split()
        for i, words in enumerate(types.splitlines()):
            name = given[i] if i < len(given) and given[i] != "?" else f"argument {i + 1}"
            is_pointer, words = words.startswith("* "), words.removeprefix("* ")
            if spelled := re.search(r"\bT = (.*?)[;\]]", words):
                words = spelled[1].replace("fp8x2", "fp8").replace("fp8x4", "fp8")
                own = _CUDAS_TYPE.fullmatch(words)
                words = _CUDAS[own[1]] if own and (is_pointer or own[1] == words) else words
            dtype = getattr(torch, words, None) if re.search(r"\d\d|8|^bool$", words) else None
            found.append(cls(kernel, name, is_pointer, words, dtype))
        return tuple(found)

    def packed(self, value: Any) -> bytes:
        return struct.pack("P", self._address(value)) if self.is_pointer else self._number(value)

    def _refuse(self, reason: str, kind: Any = TypeError) -> Exception:
        return kind(f"{self.kernel}: `{self.name}` {reason}")

    def _address(self, tensor: Any) -> int:
        if tensor is None:
            return 0
        if not isinstance(tensor, torch.Tensor):
            raise self._refuse(
                f"is a pointer, so it takes a tensor, but got {type(tensor).__name__}"
            )
        # torch has few operators for wide unsigned types, and atomicAdd needs one for 64 bits.
        signed = {torch.uint32: torch.int32, torch.uint64: torch.int64}.get(self.dtype)  # type: ignore[arg-type]
        if self.dtype and tensor.dtype not in (self.dtype, signed):
            raise self._refuse(f"points to {self.type}, but the tensor's dtype is {tensor.dtype}")
        device = "cuda" if STATE.gpus else "cpu"
        if tensor.device.type != device:
            raise self._refuse(f"must be on {device} here, but is on {tensor.device}", ValueError)
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if tensor.layout != torch.strided or is_lazy or not internals.has_storage(tensor):
            raise self._refuse("must be a plain, dense tensor that holds its values", ValueError)
        if not tensor.is_contiguous():
            layout = f"the shape {list(tensor.shape)} and the strides {list(tensor.stride())}"
            reason = f"must be contiguous, since a kernel sees no strides, but has {layout}"
            raise self._refuse(f"{reason}. Call .contiguous() on an input", ValueError)
        return tensor.data_ptr()

    def _number(self, value: Any) -> bytes:
        if self.dtype is None:
            raise self._refuse(
                f"has the type {self.type}, but only pointers and numbers can be passed"
            )
        kind: Any = numbers.Real if self.dtype.is_floating_point else numbers.Integral
        if not isinstance(value, kind):
            wanted = "a number" if self.dtype.is_floating_point else "an integer"
            raise self._refuse(
                f"is {self.type}, so it takes {wanted}, but got {type(value).__name__}"
            )
        if self.dtype.is_floating_point:
            held = torch.tensor([float(value)], dtype=torch.float64, device="cpu").to(self.dtype)
            if math.isfinite(value) and not held.double().isfinite():
                raise self._refuse(f"is {self.type}, which cannot hold {value}", OverflowError)
            return bytes(held.view(torch.uint8).tolist())
        bits = 1 if self.dtype == torch.bool else 8 * self.dtype.itemsize
        lowest = -(2 ** (bits - 1)) if self.dtype.is_signed else 0
        if not lowest <= int(value) < lowest + 2**bits:
            raise self._refuse(f"is {self.type}, which cannot hold {value}", OverflowError)
        return int(value).to_bytes(self.dtype.itemsize, "little", signed=self.dtype.is_signed)

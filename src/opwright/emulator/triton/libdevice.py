"""The everyday functions of NVIDIA's maths library, computed in float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda x: function(torch.tensor(x, device="cpu")).numpy()


def _round(x: Any) -> Any:
    """To the nearest, and away from zero on a tie."""
    return np.where(np.abs(np.fmod(x, 1)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log "
    "log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "add": np.add,
    "div": np.divide,
    "divide": np.divide,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "erfinv": _from_torch(torch.erfinv),
    "exp10": lambda x: 10**x,
    "finite": np.isfinite,
    "float2int": lambda x: np.nan_to_num(np.rint(x)).clip(-(2**31), 2**31 - 1),
    "fma": lambda x, y, z: x * y + z,
    "isfinite": np.isfinite,
    "lgamma": _from_torch(torch.lgamma),
    "llabs": np.abs,
    "llrint": np.rint,
    "llround": _round,
    "nearbyint": np.rint,
    "normcdf": _from_torch(torch.special.ndtr),
    "mul": np.multiply,
    "pow": np.power,
    "powi": np.power,
    "rcp": np.reciprocal,
    "round": _round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sub": np.subtract,
}


def compute(symbol: str, *args: Any) -> Any:
    """`symbol` is such as __nv_tanh, __nv_tanhf, __nv_fast_expf, __nv_isnand or __nv_fdiv_rn."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    # An f or a d at either end gives the precision.
    starts = [name, name[1:]] if name[0] in "fd" else [name]
    for spelling in starts + [start[:-1] for start in starts if start[-1] in "fd"]:
        if spelling in FUNCTIONS:
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in args]
            return FUNCTIONS[spelling](*wide)
    raise NotImplementedError(f"the library function {symbol} is not emulated")

"""Every error message that the audit matches, from PyTorch, Triton or the emulator."""

import re
from typing import get_args

from opwright.emulator.faults import Kind

ALIASED_OUTPUT = re.compile(r"may not alias any inputs")
WRONG_ARGUMENTS = re.compile(
    r"missing \d+ required \S+ argument|positional arguments? but|unexpected keyword argument"
)
WRONG_RESULTS = re.compile(
    r"invalid gradient|(incorrect|invalid) number of (forward )?gradients|same structure"
    r"|forward gradient that has a different size|incompatible out_dims"
    r"|returned a gradient different than None"
)
WRONG_SHAPE = re.compile(
    r"is invalid for input of size|must match the (existing )?size|shapes cannot be multiplied"
    r"|must be a matrix|number of sizes provided"
)
NOT_SUPPORTED = re.compile(
    r"(not|n't) (yet |currently |been )?(support|implement|differentiable)|unsupported(?! operand)"
    r"|no autograd formula|only supports?",
    re.IGNORECASE,
)
COMPILED_ASSERTION = re.compile(r"expected size|wrong number of dimensions|aligned")
COMPILER_MISSING = re.compile(r"CppCompileError|InvalidCxxCompiler")
VMAP_FALLBACK = re.compile(r"fallback")
GPU_LOST = re.compile(
    r"illegal (memory access|instruction)|unspecified launch failure"
    r"|CUDA( error|\]).*(device-side assert|misaligned address|illegal address|timed out)",
    re.IGNORECASE,
)
"""After one of these, every CUDA call in the process raises."""
GRID_LIMIT = re.compile(r"y and z stop at|a GPU takes 0 to")
GRID_TOO_LONG = re.compile(r"number of blocks negative")
SATURATING_CAST = re.compile(r"casts a float .* where a GPU would saturate")
EMULATOR_TRAP = re.compile(r"\bkernel (.+?) stopped: (?!interrupted|.*is not emulated)(.*)", re.S)
EMULATOR_FAULT = re.compile(
    rf"\b({'|'.join(get_args(Kind))}) in (?:kernel (.+?)|host code): (.*)", re.S
)
"""A `KernelFault` that has passed through C++ keeps only its text."""

"""Every error message that the audit matches, from PyTorch, Triton or the emulator."""

import re

ALIASED_OUTPUT = re.compile(r"may not alias any inputs")
BROKEN_BACKWARD = re.compile(r"invalid gradient|incorrect number of gradients|same structure")
COMPILED_ASSERTION = re.compile(r"expected size|wrong number of dimensions|aligned")
COMPILER_MISSING = re.compile(r"CppCompileError|InvalidCxxCompiler")
VMAP_FALLBACK = re.compile(r"fallback")
NO_FAKE = re.compile(
    r"no fake impl|UnsupportedOperatorException|DynamicOutputShapeException"
    r"|DataDependentOutputException|'Meta' backend",
    re.IGNORECASE,
)
GPU_LOST = re.compile(
    r"illegal (memory access|instruction)|unspecified launch failure"
    r"|CUDA( error|\]).*(device-side assert|misaligned address|illegal address|timed out)",
    re.IGNORECASE,
)
"""After one of these, every CUDA call in the process raises."""
TRITON_NEEDS_A_GPU = re.compile(r"0 active drivers|cannot be accessed from Triton|NVIDIA driver")
GRID_LIMIT = re.compile(r"y and z stop at|a GPU takes 0 to")
EMULATOR_FAULT = re.compile(
    r"\b(race|out_of_bounds|misaligned|uninitialized|barrier|launch) in kernel (.+?): (.*)", re.S
)
"""A `KernelFault` that has passed through C++ keeps only its text."""

"""Runs CUDA and Triton kernels on the CPU, and names their faults."""

from opwright.emulator.faults import BuildError, KernelFault, StreamWarning
from opwright.emulator.state import far_end

__all__ = ["BuildError", "KernelFault", "StreamWarning", "far_end"]

"""PyTorch operators with C++ and CUDA kernels. Importing the package registers them."""

# The order matters: the libraries define the operators that `ops` adds rules to.
from ._native import build_info, cuda_status, kernel_device  # isort: skip
from . import ops

__all__ = ["build_info", "cuda_status", "kernel_device", "ops"]

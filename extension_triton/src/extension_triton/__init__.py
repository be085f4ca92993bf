"""PyTorch operators with Triton kernels. Importing the package registers them."""

import torch  # noqa: F401  (if it is missing, say that first)

try:
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "extension_triton needs Triton: run `pip install triton`.", name="triton"
    ) from error

from . import ops
from ._launch import kernel_device, kernel_mode

__all__ = ["kernel_device", "kernel_mode", "ops"]

"""PyTorch operators with every rule in C++. This package only loads the library and names them."""

from extension_aten import _calling, ops
from extension_aten._library import library_path

__all__ = ["library_path", "ops"]

_calling.improve(vars(ops).values())

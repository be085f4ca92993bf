"""The operators. Each is defined, and described, in the file of the same name in csrc/."""

from collections.abc import Callable

import torch

from extension_aten import _library

_library.load()

_Operator = Callable[..., torch.Tensor]
_ops = torch.ops.extension_aten

# One line an operator. Where it has only one overload, `.default` saves choosing on every call.
mymuladd: _Operator = _ops.mymuladd.default
mynormal: _Operator = _ops.mynormal
mysquare: _Operator = _ops.mysquare.default

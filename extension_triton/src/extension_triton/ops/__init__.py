"""The operators. Each module defines one, registers its rules, and gives it a function."""

from .attention import attention as attention
from .mymuladd import mymuladd as mymuladd
from .rms_norm import rms_norm as rms_norm

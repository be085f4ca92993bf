"""The operators. Each module defines one, registers its rules, and gives it a function."""

from .mymuladd import mymuladd as mymuladd
from .rms_norm import rms_norm as rms_norm

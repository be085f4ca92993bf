"""The operators. Each module registers the Python rules of one, and gives it a function."""

from .myadd_out import myadd_out as myadd_out
from .mymul import mymul as mymul
from .mymuladd import mymuladd as mymuladd
from .rms_norm import rms_norm as rms_norm

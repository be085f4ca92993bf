"""The operators. Each module registers the Python rules of one, and gives it a function."""

from .kv_cache_write import kv_cache_write as kv_cache_write
from .myadd_out import myadd_out as myadd_out
from .mymul import mymul as mymul
from .mymuladd import mymuladd as mymuladd
from .rms_norm import rms_norm as rms_norm
from .scatter_add import scatter_add as scatter_add
from .segment_softmax import segment_softmax as segment_softmax

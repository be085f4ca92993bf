"""Makes a machine without a GPU look like one of three common machines with one.

Put this folder on PYTHONPATH, so that every Python process runs it at start-up, and set STAND_IN:

- `gpu`: the project's code is told that there is a GPU. Nothing can run on it, so any code that
  goes there fails. With USE_CUDA=0 this is a GPU without nvcc, and with TRITON_INTERPRET=1 it is
  Triton's interpreter beside a GPU.
- `old-gpu`: the same, but the GPU is a V100, and torch has no kernels for that.
- `old-driver`: torch counts one GPU, and raises when asked about it.
"""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

NAME = "a stand-in GPU"
USES_A_TEMPLATE = re.compile(r"(import|from) extension_")
_IS_OLD = os.environ.get("STAND_IN") == "old-gpu"


def _sees_the_gpu() -> bool:
    """Whether the caller is told of the GPU. PyTorch is not, and nor is a tutorial whose kernels
    are plain PyTorch: both would be right to use it."""
    caller = sys._getframe(2)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    if caller.f_globals.get("__name__", "").split(".")[0] in ("torch", "triton"):
        return False
    if _IS_OLD:  # which no page may use
        return True
    if "get_ipython" in caller.f_globals:  # a tutorial as a notebook, and its cells so far
        return bool(USES_A_TEMPLATE.search("".join(caller.f_globals["In"])))
    path = Path(caller.f_code.co_filename)
    return "tutorials" not in path.parts or bool(USES_A_TEMPLATE.search(path.read_text()))


def _pretend(cuda: Any) -> None:
    if "OPWRIGHT_EMULATED_GPUS" in os.environ:  # `opwright emulate` hides the machine's own GPU
        return
    if os.environ["STAND_IN"] == "old-driver":
        cuda.device_count = lambda: 1
    else:
        cuda.is_available = lambda: _sees_the_gpu()
        cuda.device_count = lambda: int(_sees_the_gpu())
        cuda.get_device_name = lambda device=None: NAME
        cuda.get_device_capability = lambda device=None: (7, 0) if _IS_OLD else (8, 0)
        cuda.get_arch_list = lambda: ["sm_75", "sm_80", "sm_90"] * _sees_the_gpu()


with contextlib.suppress(ImportError):  # a Python without wrapt is not the one that runs the tests
    import wrapt

    wrapt.register_post_import_hook(_pretend, "torch.cuda")

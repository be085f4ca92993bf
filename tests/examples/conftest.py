"""The proof that the templates' examples equal PyTorch's built-ins.

Run it as `pytest tests/examples`, apart from the other tests, because it sets TRITON_INTERPRET.
"""

import importlib.util
import os
import runpy
import sys

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

# This folder is on sys.path, so without Triton its subfolder `triton` would be imported as that.
if not importlib.util.find_spec("triton").origin:
    sys.modules["triton"] = None

import pytest
import torch

from scripts.sources import ROOT

pytest.register_assert_rewrite("contract", "elementwise", "helpers", "indexed", "triton_contract")

# Triton reads the variable when it is imported. Set it yourself to interpret beside a GPU.
gpu = runpy.run_path(str(ROOT / "extension_triton/src/extension_triton/_gpu.py"))
if not torch.cuda.is_available() or gpu["lacks_kernels"]():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

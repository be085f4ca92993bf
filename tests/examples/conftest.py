"""The proof that the templates' examples equal PyTorch's built-ins.

Run it as `pytest tests/examples`, apart from the other tests, because it sets TRITON_INTERPRET.
"""

import importlib.util
import os
import sys

# Inductor's caches do not notice an edited backward formula or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

# This folder is on sys.path, so without Triton its subfolder `triton` would be imported as that.
if not importlib.util.find_spec("triton").origin:
    sys.modules["triton"] = None

import pytest
import torch

pytest.register_assert_rewrite("contract", "elementwise", "helpers", "indexed", "triton_contract")

# Triton reads the variable when it is imported. Set it yourself to interpret beside a GPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

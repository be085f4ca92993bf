import os

# The compiler's caches do not notice an edited backward or fake, and would serve the old one.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

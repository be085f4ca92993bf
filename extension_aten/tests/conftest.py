import os

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)

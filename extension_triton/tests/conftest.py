import os

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the graphs are too small for a pool

import pytest
import torch
from summary import note_launches, pytest_terminal_summary  # noqa: F401


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_collectstart():
    torch.manual_seed(0)  # for the samples that a test file makes when it is imported

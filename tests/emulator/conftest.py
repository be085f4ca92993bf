import os
import shutil

import pytest
import torch


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not shutil.which("nvcc") or os.environ.get("USE_CUDA") == "0":
        pytest.skip("needs nvcc")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")

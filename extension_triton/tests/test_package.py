"""What holds whichever operators the project has."""

import os

import pytest


def test_the_kernels_have_somewhere_to_run():
    pytest.importorskip("triton", reason="Triton is not installed: run `pip install triton`")
    from extension_triton import kernel_device, kernel_mode

    has_gpu = kernel_mode() == "native" or "OPWRIGHT_EMULATED_GPUS" in os.environ
    assert kernel_device() == ("cuda" if has_gpu else "cpu")

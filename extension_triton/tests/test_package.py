"""What holds whichever operators the project has."""

import pytest


def test_the_kernels_have_somewhere_to_run():
    pytest.importorskip("triton", reason="Triton is not installed: run `pip install triton`")
    from extension_triton import kernel_device, kernel_mode

    assert (kernel_mode(), kernel_device()) in [("native", "cuda"), ("interpreted", "cpu")]

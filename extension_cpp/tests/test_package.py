"""What holds whichever operators the project has."""

import torch

import extension_cpp


def test_the_cuda_kernels_load_if_they_were_built():
    built = "no_cuda" not in extension_cpp.build_info() and torch.version.cuda is not None
    assert (extension_cpp.cuda_status() == "loaded") == built, extension_cpp.cuda_status()

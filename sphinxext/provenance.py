"""Says what ran a page, and where its GPU kernels ran. Called in the page's own process."""

import platform
import sys

from sphinxext.freshness import compiler_version


def cuda_kernel_state(emulated: bool) -> str:
    import torch

    import extension_cpp

    info = extension_cpp.build_info()
    states = []
    if "no_cuda" in info:
        states.append(f"**not built**, because {info['no_cuda']}")
    elif torch.cuda.is_available():
        states.append(f"built for, and able to run on, {torch.cuda.get_device_name()}")
    else:
        states.append(
            f"**compiled only** (nvcc {info['nvcc']}, for {', '.join(info['architectures'])})"
        )
    if emulated:
        states.append("their sources **ran on the CPU**, emulated")
    return "; ".join(states)


def describe_run() -> str:
    """A few sentences, valid as rST and as Markdown."""
    import torch

    device = f"the CPU ({platform.machine()}, threads: {torch.get_num_threads()})"
    device += f" and {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ", no GPU"
    text = (
        f"Run with torch {torch.__version__}, Python {platform.python_version()} and "
        f"{compiler_version()}, on {device}."
    )
    if "extension_cpp" in sys.modules:
        text += (
            f" The CUDA kernels of extension_cpp: {cuda_kernel_state('emulator' in sys.modules)}."
        )
    if "extension_triton" in sys.modules:
        where = (
            "**ran on a GPU**" if torch.cuda.is_available() else "**ran on the CPU**, interpreted"
        )
        text += f" The Triton {sys.modules['triton'].__version__} kernels {where}."
    return text

# Support file: `opwright update` replaces it, unless you have edited it.
"""Tells whether there are kernels for this machine's GPU. `torch.cuda.is_available()` does not:
it is true on a V100 or a GTX 1080, even if torch was compiled only for later cards."""

import os
import re
from collections.abc import Sequence

import torch


def is_emulated() -> bool:
    """Whether the GPU is one that `opwright emulate` has made from the CPU."""
    return "OPWRIGHT_EMULATED_GPUS" in os.environ and torch.cuda.is_available()


def lacks_kernels(architectures: Sequence[str] = ()) -> str | None:
    """Return why the current GPU cannot run torch's kernels or this package's, or None if it can
    run both. `architectures` is what this package was compiled for, such as "8.0" or "9.0+PTX"."""
    if torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability()

    def serves(architecture: str) -> bool:
        built = divmod(int(re.sub(r"\D", "", architecture)), 10)
        # The driver compiles PTX for any later GPU. A binary needs the same major version.
        is_ptx = "PTX" in architecture or "compute" in architecture
        return built <= (major, minor) and (is_ptx or built[0] == major)

    torchs = f"torch {torch.__version__}", torch.cuda.get_arch_list()
    for owner, listed in (torchs, ("this package", architectures)):
        if listed and not any(map(serves, listed)):
            return (
                f"{owner} has no kernels for the {torch.cuda.get_device_name()} (compute "
                f"capability {major}.{minor}), only for {', '.join(listed)}"
            )
    return None

"""Reads the flags that a project gives its real compilers."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

RELOCATABLE = "-D__CUDACC_RDC__"  # which nvcc defines with -rdc=true
_LONG = {"--define-macro": "-D", "--undefine-macro": "-U", "--include-path": "-I"}
_ABI = "_GLIBCXX_USE_CXX11_ABI"
_OLDEST_GPU = {"12": 50, "13": 75}  # that each major release of CUDA compiles for


def _words(flags: Iterable[str]) -> list[str]:
    words = [word for flag in flags for word in shlex.split(flag)]
    long = (word.partition("=") for word in words)
    return [
        _LONG[name] + value if name in _LONG else name + is_set + value
        for name, is_set, value in long
    ]


def preprocessor_flags(flags: Iterable[str]) -> Iterator[str]:
    """Keep the flags that change the source. The rest are about code for a GPU."""
    words = iter(_words(flags))
    for word in words:
        if word in ("-rdc=true", "-dc", "--relocatable-device-code=true"):
            yield RELOCATABLE
        match = re.fullmatch(r"(-D|-U|-I|-isystem|-include)(.*)", word)
        if not match:
            continue
        option, value = match[1], match[2] or next(words, "")
        if option == "-include":
            yield from (option, value)
        elif option in ("-D", "-U"):
            yield from [option + value] * (not value.startswith(_ABI))
        elif not Path(value, "cuda_runtime.h").exists() and Path(value).name != "cccl":
            yield f"-I{Path(value).resolve()}"  # whereas a toolkit's headers would hide ours


def linker_flags(flags: Iterable[str]) -> list[str]:
    """Keep those that name a library, unless it is one of CUDA's."""
    kept = (w for w in _words(flags) if not re.fullmatch(r"-l(\w*cu|nv|amdhip).*|-s|-dlink", w))
    return list(kept)


def harmful(flags: Iterable[str]) -> list[str]:
    """Say which flags would break the real build with this torch. The emulator ignores them."""
    import torch

    header = (Path(torch.__file__).parent / "include/ATen/ATen.h").read_text()
    needed = int(max(re.findall(r"__cplusplus < 20(\d\d)", header), default=17))
    release = (torch.version.cuda or "").partition(".")[0]
    oldest, found = _OLDEST_GPU.get(release, 0), []
    listed = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if any(int(major + minor) < oldest for major, minor in listed):
        found.append(f"TORCH_CUDA_ARCH_LIST names a GPU that CUDA {release} has dropped")
    for word in dict.fromkeys(_words(flags)):
        if (standard := re.fullmatch(r"--?std=(?:c|gnu)\+\+(\d\d)", word)) and int(
            standard[1]
        ) < needed:
            found.append(f"{word} is too old for the headers of this torch, which need C++{needed}")
        elif any(int(number) < oldest for number in re.findall(r"(?:sm|compute)_(\d+)", word)):
            found.append(f"{word} names a GPU that CUDA {release} has dropped")
        elif word == f"-D{_ABI}={not torch.compiled_with_cxx11_abi():d}":
            found.append(f"{word} is not what this torch was built with")
    return [f"{reason}, so the real build would fail." for reason in found]

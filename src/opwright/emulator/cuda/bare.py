"""`load_kernels`, which builds `__global__` functions that have no launcher, and launches them."""

import ctypes
import operator
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opwright import internals
from opwright.emulator.cuda import cache, library, runtime
from opwright.emulator.cuda.build import Build
from opwright.emulator.cuda.given_flags import preprocessor_flags
from opwright.emulator.cuda.parameters import Parameter
from opwright.emulator.cuda.units import Source
from opwright.emulator.faults import BuildError
from opwright.emulator.state import STATE

_LISTED: dict[Path, list[list[str]]] = {}  # a library lists its kernels only once
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """`kernel[grid, block](arguments)` launches it, as `kernel<<<grid, block>>>(arguments)` does.

    The grid and the block are integers, or tuples of up to three. A third subscript is the dynamic
    shared memory in bytes. A pointer takes a contiguous tensor of its type, or `None`.
    """

    name: str
    overloads: dict[int, tuple[Parameter, ...]]  # by the runtime's number for each

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if not (isinstance(configuration, tuple) and len(configuration) in (2, 3)):
            raise TypeError(f"expected {self.name}[grid, block], and perhaps the shared bytes")
        grid, block, shared_bytes, *_ = *configuration, 0
        sizes = (ctypes.c_uint * 6)(*_sizes("grid", grid), *_sizes("block", block))
        shared = ctypes.c_size_t(_size("shared memory", shared_bytes))
        return lambda *arguments: _launch(self, sizes, shared, arguments)

    def __call__(self, *_: object) -> None:
        raise TypeError(f"a launch needs a grid and a block: {self.name}[grid, block](arguments)")


class Kernels:
    """The kernels of one source, as attributes. An instance of a template is an item."""

    def __init__(self, records: list[list[str]]) -> None:
        self._unlisted = {name[1:] for _, name, *_ in records if name[0] == "?"}
        self._kernels: dict[str, Kernel] = {}
        for number, name, names, types in (record for record in records if record[1][0] != "?"):
            kernel = self._kernels.setdefault(name, Kernel(name, {}))
            kernel.overloads[int(number)] = Parameter.all_of(name, names, types)

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(self._why_not(name))
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name not in vars(self).get("_kernels", ()):
            raise AttributeError(self._why_not(name) if vars(self) else name)
        return self._kernels[name]

    def __dir__(self) -> list[str]:
        return list(self._kernels)

    def _why_not(self, name: str) -> str:
        if (plain := name.partition("<")[0]) in self._unlisted:
            return (
                f"{plain} is a template. Say which instances you need, as "
                f"in load_kernels(source, instances=['{plain}<float>'])['{plain}<float>']"
            )
        return f"the source has no kernel {name}. It has: {', '.join(self._kernels) or 'none'}"


def load_kernels(
    source: str | os.PathLike[str], *, instances: Sequence[str] = (), flags: Sequence[str] = ()
) -> Kernels:
    """Build the `__global__` functions of some CUDA source, with no launcher and no torch headers.

    `kernels.NAME[grid, block](tensors and numbers)` then launches one in the emulator. It takes CPU
    tensors, or CUDA tensors under `opwright emulate`.

    :param source: The text, which reports call `kernels.cu`, or the path of a `.cu` file.
    :param instances: Of templates, such as `"scale<float, 4>"`. Get each as `kernels[instance]`.
    :param flags: The `-D` and `-I` flags that the source needs.
    """
    if isinstance(instances, str) or isinstance(flags, str):
        raise TypeError("instances and flags must be lists of strings")
    if isinstance(source, str) and not re.fullmatch(r"[^\n;{]*\.cuh?", source):
        path = cache.folder_of("inline", {"kernels.cu": source}) / "kernels.cu"
    elif (path := Path(source).resolve()).suffix not in (".cu", ".cuh"):
        raise ValueError(f"the name of a file of kernels must end in .cu, but got {source}")
    given = tuple(preprocessor_flags(flags))
    objects = Build([Source(path, given, not STATE.gpus, tuple(instances))], path.parent).finish()
    with _LOCK:
        loaded = library.load(objects, path.parent, not STATE.gpus)
        if loaded.path not in _LISTED:
            records = runtime.library()[0].opwright_new_kernels().decode().split("\x1e")[:-1]
            _LISTED[loaded.path] = [record.split("\x1f") for record in records]
    if not _LISTED[loaded.path]:
        raise BuildError("The source defines no __global__ function.")
    return Kernels(_LISTED[loaded.path])


def _size(what: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"the {what} takes integers, but got {value!r}. Divide with //")
    if not 0 <= value < 2**32:
        raise ValueError(f"the {what} cannot have the size {value}")
    return operator.index(value)


def _sizes(what: str, given: Any) -> list[int]:
    sizes = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a {what} has 1 to 3 sizes, but got {given}")
    return [_size(what, size) for size in (*sizes, 1, 1)[:3]]


def _packed(
    name: str, parameters: tuple[Parameter, ...], arguments: tuple[Any, ...]
) -> list[bytes]:
    if len(arguments) != len(parameters):
        names = ", ".join(each.name for each in parameters)
        count = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
        raise TypeError(f"{name}({names}) takes {count}, but got {len(arguments)}")
    return list(map(Parameter.packed, parameters, arguments))


def _chosen(kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[int, list[bytes]]:
    """The overload that takes these arguments, and their bytes."""
    fitting, refusals = [], []
    for number, parameters in kernel.overloads.items():
        try:
            fitting.append((number, _packed(kernel.name, parameters, arguments)))
        except TypeError as refusal:
            refusals.append(str(refusal))
    if len(fitting) > 1:
        raise TypeError(f"several kernels named {kernel.name} take these arguments. Rename one")
    if not fitting:
        raise TypeError("\n".join(refusals))
    return fitting[0]


@internals.never_traced
def _launch(kernel: Kernel, sizes: Any, shared_bytes: Any, arguments: tuple[Any, ...]) -> None:
    number, values = _chosen(kernel, arguments)
    pairs = zip(kernel.overloads[number], arguments, strict=True)
    pointers = (ctypes.c_char_p * len(values))(*values)
    tensors = [(each, argument) for each, argument in pairs if isinstance(argument, torch.Tensor)]
    native, on_cpu = runtime.library()[0], not STATE.gpus

    def start(*_: object) -> None:
        for each, tensor in tensors:
            address = ctypes.c_void_p(internals.address_in_cpp(tensor))
            native.opwright_saw_tensor(address, on_cpu, each.name.encode())
        if error := native.opwright_launch(number, sizes, shared_bytes, pointers):
            raise RuntimeError(error.decode(errors="replace"))

    runtime.call(start, arguments, {}, on_cpu)

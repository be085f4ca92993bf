"""Puts a library's CUDA kernels where the dispatcher looks for CPU kernels.

The library has registered everything in private namespaces, so it clashes with nothing: neither
with the real build of the same project, nor with another version of itself.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from opwright import events, internals
from opwright.emulator.cuda import runtime
from opwright.emulator.cuda.library import Library
from opwright.emulator.faults import BuildError
from opwright.emulator.news import Called
from opwright.internals import OpOverload, has_kernel, overload

_COMPOSITE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
# A private kernel's key: the public key that it serves, and a key under which to ask for it. A
# kernel for all devices is what serves one that nobody writes a kernel for. Later rows win.
_KEYS = {
    **{key: (key, key) for key in ("CPU", "Meta", "AutogradCPU", "AutocastCPU", "BackendSelect")},
    **{key: (key, key) for key in ("ADInplaceOrView", "FuncTorchBatched")},
    **{key: (key, "Lazy") for key in _COMPOSITE},
    "Autograd": ("Autograd", "AutogradLazy"),
    "AutogradCUDA": ("AutogradCPU", "AutogradCUDA"),
    "AutocastCUDA": ("AutocastCPU", "AutocastCUDA"),
    "CUDA": ("CPU", "CUDA"),
}
_DEFINED: dict[str, torch.library.Library] = {}  # the schemas that we defined, which stay
_SERVED: Counter[str] = Counter()


def is_emulated(name: str) -> bool:
    """Whether an operator, such as `my_ops::add.out`, now runs emulated code on CPU tensors."""
    return _SERVED[name] > 0


class Overrides:
    """Kernels that stand in front of the real ones until `close`."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.served: list[str] = []
        self._libraries: list[torch.library.Library] = []

    def serve(self, library: Library, with_cpu_kernels: bool) -> None:
        for private in library.operators:
            name = private.replace(library.suffix, "")
            op = _match_schemas(name, private)
            keys = [key for key in _KEYS if has_kernel(private, key)]
            is_gpu_code = not {"CUDA", *_COMPOSITE}.isdisjoint(keys)
            for key in keys:
                if key != "CPU" or with_cpu_kernels:
                    self._register(name, _KEYS[key][0], self._forward(name, op, key))
            if is_gpu_code:
                self.served.append(name)
                _SERVED[name] += 1

    def refuse_others(self, namespaces: set[str], error: Callable[[str], Exception]) -> None:
        """Keep the other operators of these namespaces from quietly running their CPU kernels."""

        def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
            raise error(name)

        for name in internals.operator_names():
            if name.partition("::")[0] not in namespaces or not _schema(name):
                continue
            is_composite = has_kernel(name, *_COMPOSITE) and not has_kernel(name, "CPU")
            if not is_composite and name not in self.served:
                self._register(name, "CPU", functools.partial(refuse, name))

    def close(self) -> None:
        _SERVED.subtract(self.served)
        for library in reversed(self._libraries):
            internals.destroy(library)

    def _forward(self, name: str, op: OpOverload, key: str) -> Callable[..., Any]:
        if internals.is_fallthrough(op.name(), key):
            return torch.library.fallthrough_kernel
        kernel = torch.library.get_kernel(op, _KEYS[key][1]).call_boxed

        def run(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if key != "CUDA" and key not in _COMPOSITE:
                return runtime.call(kernel, keys, *args, **kwargs)
            self.calls[name.partition("::")[2]] += 1
            called = Called(name, args, kwargs, runtime.call(kernel, keys, *args, **kwargs))
            if key == "CUDA":
                events.send(called)
            return called.result

        return run

    def _register(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        self._libraries.append(internals.override(name, key, kernel))


def _schema(name: str) -> str | None:
    """The operator's schema, without its name."""
    if (found := internals.current_schema(name)) is None:
        return None
    schema = str(found)
    # `Tensor!` is printed in a form that cannot be parsed.
    return re.sub(r"\(\$\d+! -> \)", "!", schema[schema.index("(") :])


def _match_schemas(public: str, private: str) -> OpOverload:
    """Give both operators the schema that one of them has, and return the private one."""
    theirs, ours = _schema(public), _schema(private)
    if theirs and ours and theirs != ours:
        if public not in _DEFINED:
            raise BuildError(
                f"the source defines {public}{ours}, but this process has {public}{theirs}. If the "
                "package is older than its source, install it again."
            )
        internals.destroy(_DEFINED.pop(public))
        theirs = None
    if ours and not theirs:
        _define(public, ours, overload(private).tags)
    elif theirs and not ours:
        _define(private, theirs, [])
    elif not ours:
        raise BuildError(
            f"the source has a kernel for {public}, but nothing defines that operator. Import the "
            "package that does first (for `opwright emulate`, with --import NAME). If you have "
            "just added the operator, install the package again."
        )
    return overload(private)


def _define(name: str, schema: str, tags: list[torch.Tag]) -> None:
    namespace, _, rest = name.partition("::")
    library = _DEFINED[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(rest + schema, tags=tags)

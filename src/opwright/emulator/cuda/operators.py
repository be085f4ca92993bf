"""Hands a library's kernels to the dispatcher.

The library has registered everything in private namespaces, so it clashes with nothing: neither
with the real build of the same project, nor with another version of itself.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from opwright import events, internals, overrides
from opwright.emulator.cuda.library import Library
from opwright.emulator.faults import BuildError
from opwright.emulator.news import Called
from opwright.internals import has_kernel, overload

_COMPOSITE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
# CUDA's come last, so that they win in a library that serves CPU tensors.
_KEYS = ["CPU", "Meta", "AutogradCPU", "AutocastCPU", "BackendSelect", "ADInplaceOrView"]
_KEYS += ["FuncTorchBatched", *_COMPOSITE, "Autograd", "AutogradCUDA", "AutocastCUDA", "CUDA"]
_DEFINED: dict[str, torch.library.Library] = {}  # the schemas that we defined, which stay


class Service:
    """Emulated kernels, which stand in front of the real ones until `close`."""

    def __init__(self, on_cpu: bool) -> None:
        self.calls: Counter[str] = Counter()
        self.served: list[str] = []
        self._device = "CPU" if on_cpu else "CUDA"
        self._undo: list[Callable[[], None]] = []

    def serve(self, library: Library, with_cpu_kernels: bool) -> None:
        for private in library.operators:
            name = private.replace(library.suffix, "")
            _match_schemas(name, private)
            keys = [key for key in _KEYS if has_kernel(private, key)]
            for key in keys:
                is_missing = self._device == "CUDA" and not has_kernel(name, "CPU")
                if key != "CPU" or with_cpu_kernels or is_missing:
                    self._replace(name, key, self._forward(library, name, private, key))
            if not {"CUDA", *_COMPOSITE}.isdisjoint(keys):
                self.served.append(name)

    def refuse_others(self, namespaces: set[str], error: Callable[[str], Exception]) -> None:
        """Keep the other operators of these namespaces from quietly running another kernel."""

        def refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
            raise error(name)

        for name in internals.operator_names():
            if name.partition("::")[0] not in namespaces or not _schema(name):
                continue
            is_composite = has_kernel(name, *_COMPOSITE) and not has_kernel(name, self._device)
            is_pythons = self._device == "CUDA" and internals.is_from_python(name, "CUDA")
            if not (is_composite or is_pythons or name in self.served):
                self._replace(name, "CUDA", functools.partial(refuse, name))

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _forward(self, library: Library, name: str, private: str, key: str) -> Callable[..., Any]:
        def fall_through(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            below = keys.remove(keys.highestPriorityTypeId())
            return overload(name).redispatch(below, *args, **kwargs)

        if internals.is_fallthrough(private, key):
            return fall_through
        kernel = functools.partial(library.call, internals.kernel_handle(private, key))

        def run(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.calls[name.partition("::")[2]] += 1
            called = Called(name, args, kwargs, kernel(keys, *args, **kwargs))
            if key == "CUDA":
                events.send(called)
            return called.result

        return run if key == "CUDA" or key in _COMPOSITE else kernel

    def _replace(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        self._undo.append(overrides.replace(name, key.replace("CUDA", self._device), kernel))


def _schema(name: str) -> str | None:
    """The operator's schema, without its name."""
    if (found := internals.current_schema(name)) is None:
        return None
    schema = str(found)
    # `Tensor!` is printed in a form that cannot be parsed.
    return re.sub(r"\(\$\d+! -> \)", "!", schema[schema.index("(") :])


def _match_schemas(public: str, private: str) -> None:
    """Give both operators the schema that one of them has."""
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


def _define(name: str, schema: str, tags: list[torch.Tag]) -> None:
    namespace, _, rest = name.partition("::")
    library = _DEFINED[name] = torch.library.Library(namespace, "FRAGMENT")
    library.define(rest + schema, tags=tags)

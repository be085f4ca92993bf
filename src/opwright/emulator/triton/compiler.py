"""Has Triton's own compiler make TTIR for a launch, so that it refuses what it would on a GPU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.jit import KernelInterface, compute_cache_key, create_function_from_signature

from opwright.emulator.faults import KernelFault
from opwright.emulator.triton import adapter
from opwright.emulator.triton.translation import Translation

_backend = functools.cache(lambda: make_backend(adapter.TARGET))


class Specialisation:
    """The types and constants that a launch gives a kernel, and the compiler's options."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if "_emulated" not in vars(kernel):
            bind = create_function_from_signature(kernel.signature, kernel.params, _backend())
            kernel._emulated = bind, {}, {}, {}
        bind, keys, self._translations, self._shared = kernel._emulated
        # As on a GPU, `device_assert` and the checks for overflow run only in debug mode.
        debug = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
        # Clusters of programs need a later GPU, and change no result.
        self.kernel, self._kwargs = kernel, kwargs | {"debug": debug, "num_ctas": 1}
        self.arguments, kinds, self.options = bind(*args, **self._kwargs)
        # A type of "constexpr" may also stand for None, or for an integer that is 1.
        self.types = [kind for kind, _ in kinds]
        # "D" marks a multiple of 16, as a model's sizes are. It changes no result, but lets Triton
        # load ahead into more shared memory.
        self._kinds = [(t, "D" if t != "constexpr" and more == "" else more) for t, more in kinds]
        self._key = compute_cache_key(keys, self._kinds, self.options), *_with_helpers(kernel.fn)

    def translation(self) -> Translation:
        """Raise what Triton would raise on a GPU, or a fault if that error is not deliberate."""
        if self._key not in self._translations:
            try:
                text = self._compile("ttir")[0].str()
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, CompilationError) and cause.__cause__:
                    cause = cause.__cause__
                # With these a kernel, or a function of `tl`, says which arguments it takes.
                if isinstance(cause, CompileTimeAssertionFailure | ValueError):
                    raise
                raise KernelFault("compile", self.kernel.__name__, self._explain(error)) from error
            self._translations[self._key] = Translation(text)
        for (name, _), (value, scope) in self.kernel.used_global_vals.items():
            if scope.get(name) != value:
                raise RuntimeError(
                    f"Global variable {name} has changed since this kernel was compiled"
                )
        return self._translations[self._key]  # type: ignore[no-any-return]

    def shared_memory(self) -> int:
        """The bytes that one program needs."""
        if self._key not in self._shared:
            self._shared[self._key] = self._compile("ttir", "ttgir", "llir")[1]["shared"]
        return int(self._shared[self._key])

    def _compile(self, *stages: str) -> tuple[Any, dict[str, Any]]:
        backend, metadata, passes = _backend(), dict[str, Any](), dict[str, Any]()
        with adapter.compiling():
            _ = self.kernel.cache_key  # which refuses a call of a plain Python function
            options, *signature = self.kernel._pack_args(
                backend, dict(self._kwargs), self.arguments, self._kinds, self.options
            )
            source, context = ASTSource(self.kernel, *signature), ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            functions, modules = (
                backend.get_codegen_implementation(options),
                backend.get_module_map(),
            )
            module = source.make_ir(adapter.TARGET, options, functions, modules, context)
            backend.add_stages(passes, options, source.language)
            for stage in stages:
                module = passes[stage](module, metadata)
        return module, metadata

    def _explain(self, error: BaseException | None) -> str:
        lines = [f"Triton {triton.__version__} does not compile this launch."]
        while error is not None:
            lines += [str(error).rstrip()] * (str(error).rstrip() not in lines[-1])
            error = error.__cause__ if isinstance(error, CompilationError) else None
        ones = [
            parameter.name
            for parameter, kind in zip(self.kernel.params, self._kinds, strict=True)
            if kind == ("constexpr", 1) and not parameter.is_constexpr
        ]
        if ones and "object has no attribute" in lines[-1]:
            lines.append(
                f"An integer argument that is 1 becomes a constant, here {', '.join(ones)}. Write "
                "`tl.cast(n, tl.int64)` in place of `n.to(tl.int64)`, or name the argument in "
                "`triton.jit(do_not_specialize=[...])`."
            )
        return "\n".join(lines)


def _with_helpers(kernel: Callable[..., Any]) -> list[Callable[..., Any]]:
    """The kernel and the functions that it calls now. A notebook may have defined one anew."""
    found = [kernel]
    for function in found:
        names, scope = function.__code__.co_names, function.__globals__
        modules = filter(inspect.ismodule, map(scope.get, names))
        for each in [scope, *(vars(m) for m in modules if m.__name__.split(".")[0] != "triton")]:
            called = (k.fn for k in map(each.get, names) if isinstance(k, KernelInterface))
            found += [f for f in called if inspect.isfunction(f) and f not in found]
    return found

"""Ways to watch or change what `kernel[grid](...)` does."""

import contextlib
from unittest import mock

import torch
from triton.runtime import Autotuner, KernelInterface

BAND = 1 << 16  # elements on each side of a tensor
MARK = 112  # exact in every dtype


def jit_function(kernel):
    return kernel.fn if isinstance(kernel, Autotuner) else kernel


@contextlib.contextmanager
def intercepted(launch):
    """Call `launch(kernel, grid, arguments, run)` for each launch. `run(grid, arguments)` does
    the launch itself, and `arguments` is a dict by parameter name."""
    original = KernelInterface.__getitem__

    def getitem(kernel, grid):
        def run(grid, arguments):
            return original(kernel, grid)(**arguments)

        def call(*args, **kwargs):
            named = dict(zip(kernel.arg_names, args, strict=False))
            return launch(kernel, grid, named | kwargs, run)

        return call

    with mock.patch.object(KernelInterface, "__getitem__", getitem):
        yield


@contextlib.contextmanager
def recorded():
    """Collect the kernel and the arguments of each launch."""
    seen = []

    def launch(kernel, grid, arguments, run):
        seen.append((kernel, arguments))
        return run(grid, arguments)

    with intercepted(launch):
        yield seen


def _span(t):
    """All the memory from the first element of `t` to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return t.detach().as_strided((length if t.numel() else 0,), (1,))


def guard_bands():
    """Neither a GPU nor the interpreter reports a small overrun. So move each tensor between two
    bands: of NaN for an input, which spoils a result, and of MARK for an output, which must stay.
    """

    def launch(kernel, grid, arguments, run):
        inputs = {p.name for p in jit_function(kernel).params if p.is_const}
        moved, outputs = dict(arguments), []
        for name, t in arguments.items():
            if not isinstance(t, torch.Tensor):
                continue
            span = _span(t)
            start = BAND + t.data_ptr() % 16 // t.itemsize  # keep the alignment
            end = start + len(span)
            filler = torch.nan if name in inputs and t.is_floating_point() else MARK
            buffer = span.new_full((end + BAND,), filler)
            buffer[start:end] = span
            moved[name] = buffer.as_strided(t.shape, t.stride(), start)
            if name not in inputs:
                outputs.append((name, span, buffer.tensor_split((start, end))))
        run(grid, moved)
        for name, span, (before, inside, after) in outputs:
            assert (before == MARK).all() and (after == MARK).all(), f"a store outside `{name}`"
            span.data.copy_(inside)

    return intercepted(launch)


def last_program_only():
    """Interpret only the last program of a 1-D grid. With `torch.empty`, whose pages do not exist
    until they are touched, that tests offsets beyond 2**31 in little time and memory."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def launch(kernel, grid, arguments, run):
        (size,) = grid(kernel.configs[0].kwargs) if callable(grid) else grid

        def be_last(*index):
            builder.grid_dim, builder.grid_idx = (size, 1, 1), (size - 1, 0, 0)

        with mock.patch.object(builder, "set_grid_idx", be_last):
            run((1,), arguments)

    return intercepted(launch)

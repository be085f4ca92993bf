"""Ties reproductions to headings, and has the tools that they share.

A reproduction names the pytest fixtures that it needs as its parameters.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

ROOT = Path(__file__).parents[2]
ERRORS, SYMPTOMS = {}, {}
_numbers = itertools.count()


def _entry(table, heading):
    def register(function):
        assert heading not in table, f"two reproductions of {heading!r}"
        table[heading] = function
        return function

    return register


def error(heading):
    """The function makes a mistake, and raises the error or returns the output that holds it."""
    return _entry(ERRORS, heading)


def symptom(heading):
    """The function asserts that a silent fault shows, and that the page's fix ends it."""
    return _entry(SYMPTOMS, heading)


def text_of(exception):
    """The messages of an exception and of its causes. A traceback would quote our own source."""
    cause = text_of(exception.__cause__) if exception.__cause__ else ""
    return f"{cause}\n{type(exception).__name__}: {exception}"


def run(*command, succeeds=False, cwd=None, **variables):
    """Run a command that must fail, unless told otherwise, and return its output."""
    env = os.environ | {"LC_ALL": "C"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    output = done.stdout + done.stderr
    if (done.returncode == 0) != succeeds:
        pytest.fail(f"unexpected exit status {done.returncode}:\n{output}")
    return output


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def new_name():
    return f"trouble::op{next(_numbers)}"


def square(x: Tensor) -> Tensor:
    return (x * x).contiguous()


def like(x, *rest):
    return x.new_empty(x.shape)


def operator(kernel=square, fake=like, backward=None, mutates_args=(), **options):
    """A new operator. `backward` is called with the gradient and then the inputs."""
    op = torch.library.custom_op(new_name(), kernel, mutates_args=mutates_args, **options)
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(
            lambda ctx, grad: backward(grad, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return op


def overload(name):
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short).default


def defined(schema, kernel):
    """A new operator with only a CPU kernel, registered as C++ would register it."""
    name = new_name()
    torch.library.define(name, schema)
    torch.library.impl(name, "CPU", kernel)
    return overload(name)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend=backend, fullgraph=True, **options)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)

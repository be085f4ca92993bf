"""The dtypes, layouts and compilers that extension_aten's examples are tested with."""

import sys
import textwrap

import forking
import pytest
import torch

import extension_aten

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gapped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:, :1].expand(x.shape),
}


@pytest.fixture(autouse=True)
def no_vmap_fallback():
    """Make a missing vmap rule an error instead of a slow loop."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.fixture(params=[torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """A function that puts a 4-D tensor into one memory layout."""
    return LAYOUTS[request.param]


@pytest.fixture
def compile_counting():
    """torch.compile with dynamic shapes. Returns the function, and a counter of its graphs."""
    from torch._dynamo.testing import CompileCounterWithBackend

    def compile(function, backend="aot_eager"):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter

    return compile


@pytest.fixture(scope="session")
def run_on_bare_library(tmp_path_factory):
    """Run code in a new process that has loaded the library, and cannot import the package."""

    def run(code):
        script = tmp_path_factory.mktemp("bare") / "script.py"
        script.write_text(
            "import sys, torch\n"
            "sys.modules['extension_aten'] = None\n"
            "torch.ops.load_library(sys.argv[1])\n"
            "torch._C._functorch._set_vmap_fallback_enabled(False)\n"
            "ops = torch.ops.extension_aten\n" + textwrap.dedent(code)
        )
        command = [sys.executable, script, extension_aten.library_path()]
        done = forking.run(command, cwd=script.parent)
        assert done.returncode == 0, done.stderr
        return script.parent

    return run

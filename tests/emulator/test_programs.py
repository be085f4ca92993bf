"""`opwright emulate`. It patches torch for good, so each program runs in a process of its own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from opwright.cli import main

CSRC = Path(__file__).parent / "kernels" / "launchers"

# Each test in here asks for a GPU, as any project's would.
GPU_TESTS = """
import copy, io, threading
import numpy, pytest, torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda:0")


def test_each_result_is_where_its_arguments_are():
    gpu, host = torch.ones(2, device="cuda", requires_grad=True), torch.ones(2)
    assert (gpu * 3).is_cuda and (host * 3).is_cpu and (gpu * host[0]).is_cuda
    gpu[torch.tensor([1])].sum().backward()
    assert gpu.grad.device == GPU
    second = gpu.to("cuda:1")
    assert (second + 1).device == torch.device("cuda:1")
    for mixed in (
        lambda: gpu + host,
        lambda: gpu + second,
        lambda: host[0].add_(gpu[0]),
        lambda: gpu.index_select(0, torch.tensor(1)),
        lambda: torch.addmv(host[0], gpu[None], gpu),
    ):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mixed()
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        gpu.detach().numpy()
    out = torch.empty(0, device="cuda")
    assert torch.add(gpu.detach(), 1, out=out).tolist() == [2, 2] and out.is_cuda
    with pytest.raises(RuntimeError, match="single memory location"):
        out[:1].expand(2).add_(1)


def test_built_ins_that_need_more_than_a_cpu_kernel():
    sparse = nn.Embedding(4, 6, sparse=True)
    for layer in nn.LSTM(6, 3), nn.GRU(6, 3), nn.Conv1d(5, 2, 3), nn.RMSNorm(6), nn.Identity():
        results = []
        for device in ("cpu", "cuda"):
            model = copy.deepcopy(nn.Sequential(sparse, layer)).to(device)
            y = model(torch.arange(10, device=device).view(2, 5) % 4)
            y = y[0] if isinstance(y, tuple) else y
            nn.functional.scaled_dot_product_attention(y, y, y).square().sum().backward()
            results.append((y, model[0].weight.grad.to_dense()))
        assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="same device"):
        nn.Conv2d(2, 2, 1, groups=2)(torch.ones(1, 2, 3, 3, device="cuda"))
    with pytest.raises(NotImplementedError, match="aten::mm.dtype"):
        torch.mm(y[0].half(), y[0].T.half(), out_dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="softmax"):
        torch.arange(3, device="cuda").softmax(0)
    scores, lengths = torch.zeros(2, 1, 3, device="cuda"), torch.tensor([1])
    assert nn.functional.ctc_loss(scores, lengths.cuda(), lengths + 1, lengths).is_cuda
    assert torch.linalg.svd(torch.ones(2, 3, device="cuda")).Vh.is_contiguous()


def test_random_numbers_come_from_the_gpus_own_generator():
    def draw():
        return nn.functional.dropout(torch.rand(50, device="cuda"))

    torch.manual_seed(1)
    state, first = torch.cuda.get_rng_state(), draw()
    host = torch.rand(50)
    assert not (host * 2 == first.cpu()).any()
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), first) and torch.cuda.initial_seed() == 1
    torch.cuda.default_generators[0].set_offset(0)
    assert torch.equal(draw(), first) and not torch.equal(draw(), first)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0, torch.device("cuda")])
def test_factories(device):
    host = torch.ones(2)
    for x in (
        torch.randn(2, device=device, generator=torch.Generator(device).manual_seed(0)),
        torch.tensor([1.0], device=device),
        torch.as_tensor(host, device=device),
        torch.zeros_like(host, device=device),
        host.new_ones(2, device=device).new_zeros(3),
        host.to(device)[1:] * 2,
        host.to(device=device, dtype=torch.half),
        host.cuda(device),
        nn.Linear(2, 2, device=device).weight,
        nn.Linear(2, 2).to(device).weight,
    ):
        assert (x.is_cuda, x.is_cpu, x.device, x.get_device()) == (True, False, GPU, 0)
    linear = nn.Linear(2, 2).cuda().to("cpu")
    for x in (host, host.double(), torch.empty_like(host), copy.deepcopy(linear).bias):
        assert (x.is_cuda, x.is_cpu, x.device.type, x.get_device()) == (False, True, "cpu", -1)


def test_other_ways_there():
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    assert nn.Linear(1, 1).weight.device == torch.get_default_device() == GPU
    torch.set_default_device(None)
    assert not torch.ones(1).is_cuda and torch.ones(1, device="meta").device.type == "meta"
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
    assert torch.ones(1).pin_memory().is_pinned() and torch.ones(1, pin_memory=True).is_pinned()
    assert nn.LazyLinear(1).cuda()(torch.ones(1, 1, device="cuda")).is_cuda
    assert isinstance(torch.default_generator, torch.Generator)
    torch.save(torch.ones(1).cuda(), file := io.BytesIO())
    for place in (None, "cuda", "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert (loaded.device.type, loaded.item()) == (place or "cuda", 1)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


def test_a_move_copies():
    host, array = torch.zeros(2, requires_grad=True), numpy.zeros(2)
    gpu = host.cuda()
    snapshot = gpu.cpu()
    gpu.add_(1)
    torch.as_tensor(array, device="cuda").add_(1)
    assert not (host.any() or snapshot.any() or array.any())
    assert gpu.cuda() is gpu and gpu.to("cuda") is gpu and snapshot.cpu() is snapshot
    (gpu.cpu() * 3).sum().backward()
    assert host.grad.tolist() == [3, 3]


def test_in_backward_and_in_threads():
    seen = []

    def look(x):
        seen.append(x.is_cuda and torch.ones(1, device=x.device).is_cuda)

    x = torch.ones(2, device="cuda", dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch.sin, x)
    x.register_hook(look)
    x.sum().backward()
    (thread := threading.Thread(target=look, args=[x])).start()
    thread.join()
    assert seen == [True, True]


def test_the_device():
    cuda = torch.cuda
    assert "emulator" in cuda.get_device_name() and cuda.get_device_capability(0) == (8, 0)
    assert cuda.device_count() == 2 and torch.accelerator.current_accelerator().type == "cuda"
    start, end, side = cuda.Event(enable_timing=True), cuda.Event(True), cuda.Stream()
    with cuda.device(GPU), cuda.stream(side), cuda.nvtx.range("step"):
        assert cuda.current_stream() == side != cuda.default_stream()
        start.record(), cuda.synchronize(), torch.accelerator.synchronize(), end.record()
    assert start.elapsed_time(end) > 0 and cuda.max_memory_allocated() == 0
    with pytest.raises(NotImplementedError, match="CUDA graphs are not emulated"):
        cuda.CUDAGraph()


def test_training_with_autocast():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cuda", init_scale=8.0)
    x, losses = torch.randn(16, 4, device="cuda"), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            y = model(x)
            assert y.dtype == torch.float16 and torch.is_autocast_enabled("cuda")
            assert y.softmax(0).dtype == torch.float32 == (x.cpu() @ x.cpu().T).dtype
        losses.append((y.float() - 1).square().mean())
        scaler.scale(losses[-1]).backward(), scaler.step(optimizer), scaler.update()
    assert scaler.is_enabled() and losses[-1] < losses[0] / 4


def test_a_cuda_kernel_from_python_wins():
    @torch.library.custom_op("program::which", mutates_args=(), device_types="cuda")
    def which(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return torch.full_like(x, 1)

    gpu, host = torch.zeros(1, device="cuda"), torch.zeros(1)
    which.register_fake(torch.empty_like)
    with pytest.raises(NotImplementedError):
        which(host)
    which.register_kernel("cpu", lambda x: torch.full_like(x, 2))
    assert (which(gpu).item(), which(gpu + 1).item(), which(which(host)).item()) == (1, 1, 2)
    torch.library.opcheck(which, (gpu,))
    which.register_autocast("cuda", torch.bfloat16)
    which.register_autocast("cpu", torch.float64)
    with torch.autocast("cuda"):
        assert which(gpu).dtype == torch.bfloat16

    global library  # torch 2.11 cannot compile once an operator has been deleted
    library = torch.library.Library("program", "FRAGMENT")
    library.define("plain(Tensor x) -> int")
    library.impl("plain", lambda x: 2, "CPU")
    with pytest.raises(NotImplementedError, match="'CUDA' backend"):
        torch.ops.program.plain(gpu)
    library.impl("plain", lambda x: 1, "CUDA")
    assert (torch.ops.program.plain(gpu), torch.ops.program.plain(host)) == (1, 2)


def test_a_compiled_cpu_kernel_does_not_stand_in():
    from extension_cpp import ops

    host = torch.ones(2)
    assert_close(ops.mymul(host, host), host)
    with pytest.raises(NotImplementedError, match="--csrc DIR"):
        ops.mymul(host.cuda(), host.cuda())


def test_no_run_is_recorded_as_on_a_gpu():
    from extension_cpp import kernel_device
    from opwright import events
    from opwright.kernels import states
    from opwright.kernels.watch import Run, Watcher

    copied = torch.library.custom_op(
        "watched::copy", torch.clone, mutates_args=(), device_types="cuda",
        schema="(Tensor x) -> Tensor",
    )
    events.listen(Run, (runs := []).append)
    watcher = Watcher()
    watcher.dispatcher("watched")
    copied(torch.ones(1, device="cuda"))
    assert [(run.kernel.kind, run.states) for run in runs] == [("CUDA", {states.EMULATED})]
    assert kernel_device() == "cpu"


def test_compile():
    linear = nn.Linear(4, 4).cuda()

    def model(x):
        assert x.is_cuda and x.device == GPU and torch.cuda.is_available()
        with torch.cuda.device(x.device), torch.autocast("cuda", torch.bfloat16):
            return linear(x) + torch.ones(4, device="cuda") + torch.arange(4).cuda()

    x = torch.randn(2, 4, device="cuda")
    compiled = torch.compile(model, fullgraph=True)
    assert_close(compiled(x), model(x))
    compiled(x).sum().backward()
    assert linear.weight.grad.device == GPU
    torch.export.save(torch.export.export(linear, (x,)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(x), linear(x))


def test_triton():
    pytest.importorskip("triton", reason="Triton is not installed")
    import triton, triton.language as tl, triton.testing

    @triton.jit
    def double(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)

    driver = triton.runtime.driver.active
    assert driver.get_current_target().backend == "cuda"
    x = torch.rand(100, device=driver.get_active_torch_device())
    out = torch.empty_like(x)
    times = triton.testing.do_bench(lambda: double[(2,)](x, out, 100, 64), quantiles=[0.5, 0.2])
    assert len(times) == 2 and out.device == GPU and torch.equal(out, 2 * x)
    with pytest.raises(ValueError, match=r"\\(out\\) cannot be accessed from Triton"):
        double[(2,)](x, out.cpu(), 100, 64)
    with torch.cuda.device(1), pytest.raises(RuntimeError, match="x is on cuda:0, but"):
        double[(2,)](x, out, 100, 64)

    from extension_triton import kernel_device, ops

    assert_close(ops.mymuladd(x.to(kernel_device()), x, 1.0), x * x + 1)
"""

# The CPU kernel is wrong on purpose, so that the result shows which kernel ran.
FILL = """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <cuda_runtime.h>

__global__ void count(float* x) { x[threadIdx.x] = threadIdx.x; }

void fill(torch::stable::Tensor x, int64_t n) {
  count<<<1, n>>>(static_cast<float*>(x.data_ptr()));
}

STABLE_TORCH_LIBRARY_IMPL(filling, CUDA, m) { m.impl("fill", TORCH_BOX(&fill)); }
"""
PACKAGE = """
import torch

library = torch.library.Library("filling", "DEF")
library.define("fill(Tensor(a!) x, int n) -> ()")
library.impl("fill", lambda x, n: x.__setitem__(..., -1), "CPU")
"""
SCRIPT = """
import atexit, os, pathlib, subprocess, sys, torch, filling
from torch.utils.cpp_extension import load_inline

print(__name__, sys.modules["__main__"].__file__ == __file__, sys.argv[1:], sys.path[0])
host = torch.zeros(3)
gpu = host.cuda()
torch.ops.filling.fill(gpu, 3)
print(host.tolist(), gpu.tolist())
torch.ops.filling.fill(host, 3)
print(host.tolist(), flush=True)
child = "import filling, torch; torch.ops.filling.fill(x := torch.zeros(2).cuda(), 2); print(x)"
subprocess.run([sys.executable, "-c", child], env=os.environ | {"PYTHONPATH": sys.path[0]})

source = pathlib.Path("csrc/fill.cu").read_text().replace("filling", "inlined")
source += 'STABLE_TORCH_LIBRARY(inlined, m) { m.def("fill(Tensor(a!) x, int n) -> ()"); }'
load_inline("inlined", "", source, is_python_module=False, no_implicit_headers=True)
atexit.register(torch.ops.inlined.fill, gpu, 3)
torch.ops.inlined.fill(gpu, 4)
"""


def emulate(folder, *arguments):
    command = [sys.executable, "-m", "opwright", "emulate", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "expected a script"),
        (["-m"], "expected a script"),
        (["missing.py", "--help"], "cannot open missing.py"),
        (["--csrc", "missing", __file__], "--csrc expects a folder"),
        (["--pybind", "ours._C", __file__], "--pybind needs --csrc"),
    ],
)
def test_bad_use(arguments, error, capsys):
    assert main(["emulate", *arguments]) == 2
    assert error in capsys.readouterr().err


def test_the_command_line_needs_no_torch():
    code = "import sys, opwright.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_tests_that_need_a_gpu_run_and_none_is_recorded_as_on_one(tmp_path):
    (tmp_path / "test_gpu.py").write_text(GPU_TESTS)
    done = emulate(tmp_path, "--gpus=2", "-m", "pytest", "-q", "-n1", "test_gpu.py")
    assert done.returncode == 0, done.stdout + done.stderr
    triton = int(find_spec("triton") is not None)
    assert f"{16 + triton} passed" in done.stdout
    assert f"nothing ran on a GPU. Kernel launches: 0 CUDA, {2 * triton} Triton." in done.stderr


@pytest.mark.slow
def test_launchers_on_two_gpus():
    options = ["--gpus=2", f"--csrc={CSRC}", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = emulate(CSRC.parents[1], *options, "test_devices.py")
    assert done.returncode == 0 and "17 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_an_audit_refuses_cuda_sources_that_no_sample_would_reach(tmp_path):
    (tmp_path / "cases.py").write_text("import torch\nCASE = torch.sin, [(torch.ones(4),)]")
    command = [sys.executable, "-m", "opwright", "audit", "cases:CASE", f"--csrc={CSRC}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "no sample is on the GPU" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_script_with_cuda_sources(tmp_path):
    files = {"csrc/fill.cu": FILL, "app/filling.py": PACKAGE, "app/run.py": SCRIPT}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    done = emulate(tmp_path, "--csrc=csrc", "app/run.py")
    assert (done.returncode, done.stdout) == (2, "") and "--import" in done.stderr

    done = emulate(tmp_path, "--csrc=csrc", "--import=filling", "app/run.py", "-m", "--reverse")
    assert done.stdout.splitlines() == [
        f"__main__ True ['-m', '--reverse'] {tmp_path / 'app'}",
        "[0.0, 0.0, 0.0] [0.0, 1.0, 2.0]",
        "[-1.0, -1.0, -1.0]",
        "tensor([0., 1.], device='cuda:0')",
    ], done.stderr
    assert done.returncode == 1 and "KernelFault: out_of_bounds in kernel count" in done.stderr
    frames = [line for line in done.stderr.splitlines() if line.startswith("  File ")]
    assert "run.py" in frames[0] and not [line for line in frames if "opwright/emulator" in line]
    assert "Kernel launches: 4 CUDA, 0 Triton" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_module_gets_its_arguments_and_sets_the_exit_status(tmp_path):
    (tmp_path / "leave.py").write_text("import sys; print(*sys.argv, sys.path[0]); sys.exit(3)")
    done = emulate(tmp_path, "--reverse", "-m", "leave", "-h", "--", "x")
    assert done.stdout.split() == [str(tmp_path / "leave.py"), "-h", "--", "x", str(tmp_path)]
    assert done.returncode == 3 and "nothing ran on a GPU" in done.stderr

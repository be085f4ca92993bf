"""What does not depend on any operator: importing, the choice of mode, and the bounds checks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import forking
import pytest
import torch
import triton
import triton.language as tl
from extension_triton._derivatives import register_out_rules
from torch._dynamo.backends.common import aot_autograd

from extension_triton import _launch, kernel_device, kernel_mode


def run(code):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    return forking.run([sys.executable, "-c", code], env=environment)


def test_kernel_mode(device):
    assert kernel_mode() == {"cpu": "interpreted", "cuda": "native"}[device]


@pytest.mark.slow
def test_the_native_path_is_quiet_and_has_no_adapter():
    result = run(
        "import sys, torch._dynamo, triton; sys.stderr.write('ours:');"
        "import extension_triton; print(*sys.modules)"
    )
    assert result.returncode == 0 and result.stderr.endswith("ours:"), result.stderr
    assert "extension_triton._interpreter" not in result.stdout.split()


@pytest.mark.slow
def test_without_triton_the_import_says_what_to_install():
    result = run("import sys; sys.modules['triton'] = None; import extension_triton")
    assert "extension_triton needs Triton: run `pip install triton`" in result.stderr


@pytest.mark.slow
def test_setting_the_variable_too_late_is_an_error():
    result = run("import os, triton; os.environ['TRITON_INTERPRET'] = '1'; import extension_triton")
    assert "TRITON_INTERPRET changed after Triton was imported" in result.stderr


@pytest.mark.parametrize("has_gpu", [False, True])
def test_kernel_device(monkeypatch, has_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(_launch, "lacks_kernels", lambda: None)
    monkeypatch.setattr(_launch, "_INTERPRETED", True)
    assert kernel_device() == "cpu"
    monkeypatch.setattr(_launch, "_INTERPRETED", False)
    if has_gpu:
        assert kernel_device() == "cuda"
        monkeypatch.setattr(_launch, "lacks_kernels", lambda: "torch has none for a V100")
        with pytest.raises(RuntimeError, match="a V100.*TRITON_INTERPRET=1"):
            kernel_device()
    else:
        with pytest.raises(RuntimeError, match="sees no GPU.*TRITON_INTERPRET=1"):
            kernel_device()


def test_a_launch_switches_to_the_device_of_its_tensor():
    t = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))
    with mock.patch("torch.cuda.is_initialized"), mock.patch("torch.cuda.device") as guard:
        assert _launch.on_device_of(t) is guard.return_value
    guard.assert_called_once_with(t.device)


@_launch.interpretable
@triton.jit
def sum_kernel(x: tl.const, out, loads, stores, SHIFT: tl.constexpr):
    offsets = tl.arange(0, 8)
    total = tl.sum(tl.load(x + offsets, offsets < loads, other=0.0))
    tl.store(out + offsets + SHIFT, total, offsets < stores)


def total(device, loads=5, stores=5, shift=0):
    out = torch.zeros(5, device=device)
    sum_kernel[(1,)](torch.ones(5, device=device), out, loads, stores, SHIFT=shift)
    return out


@pytest.mark.parametrize(
    ("fault", "where"),
    [({"loads": 6}, "5 of `x`"), ({"stores": 6}, "5 of `out`"), ({"shift": -1}, "-1 of `out`")],
)
def test_the_emulator_catches_a_planted_overrun(emulator, fault, where):
    assert total("cpu").tolist() == [5] * 5
    with pytest.raises(emulator.KernelFault, match=f"offset {where}"):
        total("cpu", **fault)


def test_launches_from_several_threads(device):
    counts = [1, 2, 3, 4, 5] * 4
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda loads: total(device, loads)[0].item(), counts)
    assert list(results) == counts


@pytest.mark.slow
def test_a_triton_op_with_out_rules_still_shows_its_kernel(device):
    @torch.library.triton_op("writes::total", mutates_args={"out"})
    def write_total(x: torch.Tensor, out: torch.Tensor) -> None:
        torch.library.wrap_triton(sum_kernel)[(1,)](x, out, 5, 5, SHIFT=0)

    def collect(graph, example_inputs):
        nodes.extend(graph.graph.nodes)
        return graph

    register_out_rules(torch.ops.writes.total.default)
    nodes, table = [], torch.zeros(2, 2, 5, device=device)
    step = torch.compile(
        lambda x, t: write_total(x, t[1]), backend=aot_autograd(fw_compiler=collect)
    )
    step(torch.ones(5, device=device), table[1])
    assert table.sum(2).tolist() == [[0, 0], [0, 25]]
    assert any("kernel_idx" in node.kwargs for node in nodes)

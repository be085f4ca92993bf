"""An audit of CPU tensors works whatever the GPU's state, and does not start CUDA."""

import subprocess
import sys

import pytest
from sampling import sampled

pytestmark = pytest.mark.slow

# The operator takes an index, writes to a cache and returns two tensors.
PROGRAM = """
import sys, traceback, torch, opwright
from torch import Tensor

def start():
    starts.append("".join(traceback.format_stack(limit=6)))
    raise RuntimeError("The NVIDIA driver on your system is too old")

starts = []
torch.cuda.device_count = lambda: 1
torch.cuda.is_available = torch.accelerator.is_available = lambda: sys.argv[1] == "working"
torch.cuda._lazy_init = torch.cuda.random._lazy_init = start
torch.cuda.is_current_stream_capturing = torch.accelerator.current_stream = start

def reference(cache: Tensor, row: Tensor, slot: int) -> tuple[Tensor, Tensor]:
    old = cache[slot].clone()
    cache[slot] = row
    return old, row - old

swap = torch.library.custom_op("machines::swap", reference, mutates_args=["cache"])
swap.register_fake(lambda cache, row, slot: (row.new_empty(row.shape), torch.empty_like(row)))
reports = [
    opwright.audit(swap, [(torch.randn(4, 6), torch.randn(6), 2)], reference),
    opwright.audit(torch.ops.aten.sin.default, [(torch.randn(4, 6),)], torch.sin),
]
assert not starts, starts[0]
for report in reports:
    for check in ("opcheck", "compile", "export"):
        assert report.outcomes[check] == "passed", report
assert reports[1].ok, reports[1]
assert torch._dynamo.convert_frame.torch is torch
"""


@pytest.mark.parametrize("driver", sampled(["working", "too old"], "working"))
def test_a_cpu_audit_leaves_cuda_alone(driver):
    result = subprocess.run([sys.executable, "-c", PROGRAM, driver], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

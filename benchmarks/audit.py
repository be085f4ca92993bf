"""Measures what a whole audit costs, in CPU seconds and memory."""

import importlib.util
import os
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.emulator import peak_megabytes
from opwright import audit


def reference(src: Tensor, index: Tensor, size: int) -> Tensor:
    return src.new_zeros(size, src.shape[1]).index_add(0, index, src)


def measure(name: str, *arguments: Any, **options: Any) -> None:
    start = time.process_time()
    report = audit(*arguments, **options)
    seconds = time.process_time() - start
    assert report.ok, report
    print(f"{name}: {seconds:.1f} CPU seconds, peak {peak_megabytes():.0f} MB")


def scatters() -> None:
    op = torch.library.custom_op("audit_benchmark::scatter_add", reference, mutates_args=())
    op.register_fake(lambda src, index, size: src.new_empty(size, src.shape[1]))
    op.register_autograd(
        lambda ctx, grad: (grad[ctx.saved_tensors[0]], None, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    # The first audit also imports torch's compiler. The last has the largest sample allowed.
    for name, shape in [("first", (9, 4)), ("second", (9, 4)), ("largest", (1024, 1023))]:
        sample = (torch.randn(shape), torch.randint(5, shape[:1]), 5)
        measure(f"{name} audit {shape}", op, [sample], reference, purpose="training")


def main() -> None:
    torch.set_num_threads(1)  # so that no time is spent waiting for another thread
    os.environ["TRITON_INTERPRET"] = "1"  # so that the template takes CPU tensors
    scatters()
    if not importlib.util.find_spec("triton"):
        print("The Triton kernels were left out, because Triton is not installed.")
        return
    from benchmarks.triton_audits import cases

    for name, case in cases().items():
        measure(f"Triton {name}", **case)


if __name__ == "__main__":
    main()

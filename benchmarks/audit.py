"""Measures what a whole audit costs, in CPU seconds and memory."""

import time

import torch
from torch import Tensor

from benchmarks.emulator import peak_megabytes
from opwright import audit


def reference(src: Tensor, index: Tensor, size: int) -> Tensor:
    return src.new_zeros(size, src.shape[1]).index_add(0, index, src)


def main() -> None:
    torch.set_num_threads(1)  # so that no time is spent waiting for another thread
    op = torch.library.custom_op("audit_benchmark::scatter_add", reference, mutates_args=())
    op.register_fake(lambda src, index, size: src.new_empty(size, src.shape[1]))
    op.register_autograd(
        lambda ctx, grad: (grad[ctx.saved_tensors[0]], None, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    # The first audit also imports torch's compiler. The last has the largest sample allowed.
    for name, shape in [("first", (9, 4)), ("second", (9, 4)), ("largest", (1024, 1023))]:
        sample = (torch.randn(shape), torch.randint(5, shape[:1]), 5)
        start = time.process_time()
        report = audit(op, [sample], reference, purpose="training")
        seconds = time.process_time() - start
        assert report.ok, report
        print(f"{name} audit {shape}: {seconds:.1f} CPU seconds, peak {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main()

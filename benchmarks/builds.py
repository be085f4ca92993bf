"""What the emulator's builds cost, in CPU time, as a ratio to one syntax check of torch/types.h."""

import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import torch

from opwright import emulator
from opwright.emulator.cuda import compiler

ROUNDS = 3
SOURCE = """
__global__ void fill(float* x) {{ x[threadIdx.x] = {value}; }}
void {name}(torch::Tensor x) {{ fill<<<1, 4>>>(x.data_ptr<float>()); }}
"""


def build_and_run(name: str, value: int) -> None:
    source, x = SOURCE.format(name=name, value=value), torch.zeros(4)
    with warnings.catch_warnings(action="ignore", category=emulator.StreamWarning):
        module = emulator.load_inline(name, f"void {name}(torch::Tensor);", source, functions=name)
        getattr(module, name)(x)
    assert x.eq(value).all()


def cpu_seconds(work: Callable[[], object]) -> float:
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def programs_started() -> int:
    """By a new process that builds the first module again."""
    code = f"""import sys
from {__spec__.name} import build_and_run
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
build_and_run("first", 0)
print(len(started))"""
    return int(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    header = ["-std=c++20", *compiler.includes(ours=False), "-include", "torch/types.h"]
    check = partial(compiler.run, *header, "-fsyntax-only", "-xc++", os.devnull)
    with tempfile.TemporaryDirectory() as os.environ["TORCH_EXTENSIONS_DIR"]:
        costs = {"the first build of all": [cpu_seconds(partial(build_and_run, "first", 0))]}
        checks = []
        for i in range(1, ROUNDS + 1):
            checks.append(cpu_seconds(check))
            for what, name in ("an edit to a kernel", "first"), ("a new module", f"module_{i}"):
                costs.setdefault(what, []).append(cpu_seconds(partial(build_and_run, name, i)))
        unit = statistics.median(checks)
        print(f"one syntax check of torch/types.h takes {unit:.1f} CPU seconds")
        for what, seconds in costs.items():
            print(f"{what} takes {statistics.median(seconds) / unit:.2f} times that")
        print(f"a run with nothing changed starts {programs_started()} programs")


if __name__ == "__main__":
    main()

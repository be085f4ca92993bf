"""What is timed: the cases, and the rivals in each."""

import importlib
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[], tuple[Tensor, ...]]
DTYPES = (torch.float32, torch.bfloat16)
MB = 1 << 20


@dataclass(frozen=True)
class Case:
    operator: str
    dtype: torch.dtype
    shape: tuple[int, int]
    threads: int
    backward: bool = False
    transposed: bool = False

    @property
    def output_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        """The least that must be read and written, not counting the weight."""
        forward, backward = {"mymuladd": (3, 5), "rms_norm": (2, 3)}[self.operator]
        return self.output_bytes * (forward + backward * self.backward)


def cases(device: str, short: bool) -> list[Case]:
    cores = torch.get_num_threads()

    def sized(
        operator: str,
        dtype: torch.dtype,
        mb: float,
        n: int,
        threads: int = cores,
        backward: bool = False,
        transposed: bool = False,
    ) -> Case:
        scale = 32 if device == "cuda" else 1
        rows = round(scale * mb * MB / dtype.itemsize / n)
        return Case(operator, dtype, (rows, n), threads, backward, transposed)

    found = [Case("mymuladd", torch.float32, (1, 1), cores)]
    for dtype in DTYPES:
        found.append(sized("mymuladd", dtype, 8, 2048))
        found += [sized("rms_norm", dtype, 8, 4096, backward=b) for b in (False, True)]
    found.append(sized("mymuladd", torch.float32, 8, 2048, transposed=True))
    found.append(sized("rms_norm", torch.float32, 8, 4096, transposed=True))
    if short:
        return found

    found.append(Case("rms_norm", torch.float32, (1, 1), cores))
    found.append(sized("mymuladd", torch.float32, 8, 2048, backward=True))
    for dtype in DTYPES:
        found += [sized("mymuladd", dtype, mb, 2048) for mb in (0.03125, 0.5, 4, 16, 80)]
        found.append(sized("mymuladd", dtype, 4, 1027, transposed=True))
        rows = [(0.03125, 512), (0.5, 768), (2, 1027), (4, 128), (16, 8192), (80, 4096)]
        for (mb, n), backward in itertools.product(rows, (False, True)):
            found.append(sized("rms_norm", dtype, mb, n, backward=backward))
        if cores > 1 and device == "cpu":
            found.append(sized("mymuladd", dtype, 8, 2048, threads=1))
            found += [sized("rms_norm", dtype, 8, 4096, 1, b) for b in (False, True)]
    return found


def eager_mymuladd(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a * b + c


def eager_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def templates(case: Case, device: str) -> list[str]:
    if device == "cuda":
        return [
            "extension_cpp",
            *(["extension_triton"] if importlib.util.find_spec("triton") else []),
        ]
    # extension_aten is there for its cost per call.
    return [
        "extension_cpp",
        *(["extension_aten"] if case.shape == (1, 1) and case.operator == "mymuladd" else []),
    ]


def rivals(case: Case, device: str) -> tuple[dict[str, Step], tuple[Tensor, ...]]:
    """Return a function to time for each rival, and the results that they must give."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=case.dtype, device=device)

    def matrix() -> Tensor:
        return random(*reversed(case.shape)).t() if case.transposed else random(*case.shape)

    eager: Callable[..., Tensor]
    if case.operator == "mymuladd":
        eager, inputs, scalar = eager_mymuladd, [matrix(), matrix()], 0.5
    else:
        eager, inputs, scalar = eager_rms_norm, [matrix(), random(case.shape[1])], 1e-6
    grad = random(*case.shape)

    def step(function: Callable[..., Tensor], dtype: torch.dtype = case.dtype) -> Step:
        a, b = (t.to(dtype).detach().requires_grad_(case.backward) for t in inputs)
        if not case.backward:
            return lambda: (function(a, b, scalar),)
        g = grad.to(dtype)

        def both() -> tuple[Tensor, ...]:
            result = function(a, b, scalar)
            return result, *torch.autograd.grad(result, (a, b), g)

        return both

    steps = {
        name: step(getattr(importlib.import_module(name).ops, case.operator))
        for name in templates(case, device)
    }
    torch.compiler.reset()  # Inductor at its best: a kernel made for this shape and thread count
    steps |= {"eager": step(eager), "inductor": step(torch.compile(eager, dynamic=False))}
    if not case.backward:
        a, b = inputs
        steps["limit"] = (
            (lambda: (torch.mul(a, b),)) if case.operator == "mymuladd" else (lambda: (a.clone(),))
        )
    return steps, step(eager, torch.float64)()

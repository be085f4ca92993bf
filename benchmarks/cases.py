"""What is timed: the list of cases."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

DTYPES = (torch.float32, torch.bfloat16)
MB = 1 << 20


@dataclass(frozen=True)
class Case:
    operator: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the first floating-point input that is read
    threads: int
    backward: bool = False
    transposed: bool = False
    needs_grad: bool = False  # the forward alone is timed, but it records the backward
    segment: int = 16  # the mean length of a segment; or 0, for one with half of all the rows
    cache: torch.dtype | None = None  # of a quantised cache
    aten: bool = False  # whether extension_aten takes part
    inductor: bool = True

    @property
    def output_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        """The least that must be read and written, not counting a weight or indices."""
        forward, backward = {
            "mymuladd": (3, 5),
            "attention": (4, 8),
            "scatter_add": (1 + 1 / max(self.segment, 1), 0),
            "kv_cache_write": (1 + (self.cache or self.dtype).itemsize / self.dtype.itemsize, 0),
        }.get(self.operator, (2, 3))
        return round(self.output_bytes * (forward + backward * self.backward))

    @property
    def notes(self) -> list[str]:
        """What sets the case apart, beyond its dtype and shape."""
        notes = ["needs a gradient"] * self.needs_grad
        if self.operator == "segment_softmax":
            notes.append(
                f"segments of about {self.segment}" if self.segment else "one huge segment"
            )
        if self.cache:
            notes.append(f"{str(self.cache).removeprefix('torch.')} cache")
        return notes


def cases(device: str, short: bool) -> list[Case]:
    cores, f32, bf16 = torch.get_num_threads(), *DTYPES
    scale = 32 if device == "cuda" else 1

    def sized(operator: str, dtype: torch.dtype, mb: float, n: int, **options: Any) -> Case:
        rows = round(scale * mb * MB / dtype.itemsize / n)
        return Case(operator, dtype, (rows, n), options.pop("threads", cores), **options)

    found = [Case("mymuladd", f32, (1, 1), cores, needs_grad=g, aten=True) for g in (False, True)]
    for dtype in DTYPES:
        found.append(sized("mymuladd", dtype, 8, 2048))
        found += [sized("rms_norm", dtype, 8, 4096, backward=b) for b in (False, True)]
    found += [sized(name, f32, 8, 4096, transposed=True) for name in ("mymuladd", "rms_norm")]
    compiled = device == "cpu"  # `make gpu-check` has no time to compile the cases from here on
    found += [
        sized("segment_softmax", f32, 4, 8, inductor=compiled),
        sized("segment_softmax", f32, 4, 8, backward=True, inductor=compiled),
        sized("scatter_add", f32, 4, 64, inductor=False),
        sized("kv_cache_write", bf16, 2, 1024, inductor=compiled),
    ]
    if device == "cuda":
        for n, backward in itertools.product((128, 1024, 1 << 22), (False, True)):
            found.append(sized("rms_norm", bf16, 4, n, backward=backward, inductor=False))
        for backward in (False, True):
            shape = (4, 16, 2048, 64)
            found.append(Case("attention", bf16, shape, cores, backward, inductor=False))
    if short:
        return found

    found.append(Case("rms_norm", f32, (1, 1), cores))
    found.append(sized("mymuladd", f32, 8, 2048, backward=True))
    found.append(sized("mymuladd", torch.float16, 4, 2048, aten=True))
    found.append(sized("scatter_add", torch.float16, 4, 64))
    for dtype in DTYPES:
        found += [sized("mymuladd", dtype, mb, 2048) for mb in (0.03125, 0.5, 4, 16, 80)]
        found.append(sized("mymuladd", dtype, 4, 1027, transposed=True))
        rows = [(0.03125, 512), (0.5, 768), (2, 1027), (4, 128), (16, 8192), (80, 4096)]
        for (mb, n), backward in itertools.product(rows, (False, True)):
            found.append(sized("rms_norm", dtype, mb, n, backward=backward))
        found += [sized("rms_norm", dtype, *each, transposed=True) for each in rows[1:5]]
        ragged = [(0.5, 12, 4), (1.6, 64, 32), (16, 64, 32), (8, 1024, 20), (4, 1, 16), (4, 8, 0)]
        for (mb, n, length), backward in itertools.product(ragged, (False, True)):
            found.append(sized("segment_softmax", dtype, mb, n, segment=length, backward=backward))
        found += [sized("scatter_add", dtype, mb, n) for mb, n in ((0.5, 1), (2, 16), (16, 512))]
        writes = [(0.5, 2048 // dtype.itemsize), (2, 128), (8, 1024)]  # the first has 256 tokens
        for each, cache in itertools.product(writes, (None, torch.int8, torch.float8_e4m3fn)):
            found.append(sized("kv_cache_write", dtype, *each, cache=cache))
        if cores > 1 and device == "cpu":
            found.append(sized("mymuladd", dtype, 8, 2048, threads=1))
            found += [
                sized("rms_norm", dtype, 8, 4096, threads=1, backward=b) for b in (False, True)
            ]
    return found

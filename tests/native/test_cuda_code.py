"""What can be known of the CUDA kernels' speed without a GPU: what nvcc makes of them, and what the
emulator counts. They are compiled and emulated here, and never timed."""

import contextlib
import functools
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import extension_cpp  # noqa: F401 (it registers the operators)
from opwright import emulator
from opwright.emulator import Launch
from scripts.sources import ROOT

CSRC = ROOT / "extension_cpp" / "csrc"
pytestmark = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

# An H100 SXM has 132 multiprocessors. Each holds 32 blocks, 64 warps and 228 KB of shared memory,
# and has four register files of 16,384, from which a warp takes a multiple of 256.
MULTIPROCESSORS = 132

# About 2**26 elements each, in a number of rows that gives every block the same work.
SHAPES = {
    "128": (506_880, 128),
    "1024": (67_584, 1024),
    "4096": (16_896, 4096),
    "4099": (16_896, 4099),
    "long": (16, 2**22),
}


class Kernel(NamedTuple):
    name: str  # mangled: Li4E is a template argument of 4, and Id a first one of double
    registers: int
    shared_bytes: int
    stack_bytes: int  # for spilled registers, and for arrays that are not kept in registers
    ptx: str


@functools.cache
def compiled(stem: str, architecture: str = "sm_90") -> list[Kernel]:
    command = ["nvcc", "-cubin", f"-arch={architecture}", "-O3", "-std=c++20", "--keep"]
    command += ["-Xptxas=-v", "--expt-relaxed-constexpr", "-DUSE_CUDA"]
    command += ["-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{CSRC}"]
    command += [f"-I{Path(torch.__file__).parent / 'include'}", str(CSRC / f"cuda/{stem}.cu")]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        entries = Path(folder, f"{stem}.ptx").read_text().split(".entry ")[1:]

    def kernel(ptx: str) -> Kernel:
        name = ptx.partition("(")[0]
        report = result.stderr.split(f"entry function '{name}'")[1].partition("entry function")[0]
        registers, stack = (
            re.findall(r"Used (\d+) reg", report),
            re.findall(r"(\d+) bytes st", report),
        )
        shared = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        return Kernel(name, int(registers[0]), shared, int(stack[0]), ptx)

    return [kernel(entry) for entry in entries]


@needs_nvcc
@pytest.mark.parametrize(
    ("stem", "architecture"),
    [
        ("mymuladd", "sm_90"),
        ("rms_norm", "sm_90"),
        pytest.param("rms_norm", "sm_80", marks=pytest.mark.exhaustive),
    ],
)
def test_no_spills(stem: str, architecture: str) -> None:
    assert {kernel.stack_bytes for kernel in compiled(stem, architecture)} == {0}


@needs_nvcc
@pytest.mark.parametrize("stem", ["mymuladd", "rms_norm"])
def test_16_byte_accesses(stem: str) -> None:
    packed = [kernel for kernel in compiled(stem) if re.search(r"Li[248]E", kernel.name)]
    assert len(packed) == {"mymuladd": 4, "rms_norm": 18}[stem]
    for kernel in packed:
        accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", kernel.ptx)
        sizes = [(kind, int(count or 1) * int(bits) // 8) for kind, count, bits in accesses]
        narrow = [kind for kind, size in sizes if size < 16]
        assert ("ld", 16) in sizes, kernel.name
        if "pieces_kernel" in kernel.name:  # all that it stores is a piece's two sums
            assert narrow in ([], ["st"]), kernel.name
            continue
        assert ("st", 16) in sizes, kernel.name
        if stem == "mymuladd":  # the tail has two loads and a store of one element
            assert len(narrow) <= 3, kernel.name
        else:  # a piece's sums
            assert narrow in ([], ["ld"]), kernel.name


def launches(
    shape: tuple[int, int], dtype: torch.dtype, backward: bool, whole: bool = False
) -> list[Launch]:
    """Those of rms_norm. Unless `whole` is set, only the last block of each grid runs."""
    x, weight = torch.empty(shape, dtype=dtype), torch.ones(shape[1], dtype=dtype)
    blocks = contextlib.nullcontext() if whole else emulator.far_end()
    with emulator.emulate(CSRC), blocks, emulator.count() as found:
        if backward:
            torch.ops.extension_cpp.rms_norm_backward(torch.empty_like(x), x, weight, 1e-6)
        else:
            torch.ops.extension_cpp.rms_norm(x, weight, 1e-6)
    return found


def warps_in_flight(launch: Launch) -> int:
    """How many an H100 holds at once, of the kernel's most demanding variant but for double."""
    name = f"{len(launch.kernel)}{launch.kernel}I"
    variants = [k for k in compiled("rms_norm") if name in k.name and f"{name}d" not in k.name]
    registers = math.ceil(max(k.registers for k in variants) * 32 / 256) * 256
    shared_bytes = max(k.shared_bytes for k in variants) + 1024  # the system takes that of a block
    warps = launch.warps // math.prod(launch.grid)
    blocks = min(32, 64 // warps, 4 * (16_384 // registers) // warps, 228 * 1024 // shared_bytes)
    return min(launch.warps, MULTIPROCESSORS * blocks * warps)


@needs_nvcc
@dtypes
@pytest.mark.parametrize("shape", SHAPES)
def test_warps_in_flight(shape: str, dtype: torch.dtype) -> None:
    *pieces, forward = launches(SHAPES[shape], dtype, backward=False)
    assert warps_in_flight(forward) >= 60 * MULTIPROCESSORS

    # The backward's registers leave room for 32 warps. A row of 4099 takes 17, so one block fits.
    *more_pieces, backward, columns = launches(SHAPES[shape], dtype, backward=True)
    assert warps_in_flight(backward) >= (17 if shape == "4099" else 32) * MULTIPROCESSORS
    assert len(pieces) == len(more_pieces) == (shape == "long")
    assert all(warps_in_flight(each) >= 32 * MULTIPROCESSORS for each in pieces + more_pieces)

    # No thread adds more than nine partial sums in series.
    assert math.ceil(backward.grid[1] / columns.block[1]) <= 9


def moved(found: list[Launch], whole: bool = False) -> tuple[int, int]:
    """The bytes that the threads moved, and the bytes in the sectors of their transactions."""
    traffic = [
        (1 if whole else math.prod(launch.grid), each)
        for launch in found
        for each in (launch.loads, launch.stores)
    ]
    return sum(n * t.bytes for n, t in traffic), sum(32 * n * t.transactions for n, t in traffic)


# Bytes and transactions, over the least possible. The forward reads x twice and the weight for each
# row, which a GPU's cache should serve. The backward reads only a long row twice. Rows of 4099 are
# not aligned, so a warp's 128 or 64 bytes touch one sector more than they fill.
@dtypes
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_traffic(shape: str, dtype: torch.dtype, backward: bool) -> None:
    rows, n = SHAPES[shape]
    least = ((3 * rows + 2) if backward else (2 * rows + 1)) * n * dtype.itemsize
    bound = 2.0 if not backward else 2.2 if shape == "long" else 1.04
    unaligned = 1 + 1 / dtype.itemsize if shape == "4099" else 1
    by_threads, by_sectors = moved(launches(SHAPES[shape], dtype, backward))
    assert least <= by_threads <= bound * least
    assert least <= by_sectors <= bound * unaligned * least


@pytest.mark.parametrize("n", [128, 1024])
def test_the_last_block_stands_for_all_and_the_backward_moves_each_element_once(n: int) -> None:
    shape = (2**18 // n, n)
    whole = launches(shape, torch.float32, backward=True, whole=True)
    assert moved(whole, whole=True) == moved(launches(shape, torch.float32, backward=True))

    backward, columns = whole
    x_bytes, scratch_bytes = 4 * math.prod(shape), 4 * n * backward.grid[1]
    weight_bytes = scratch_bytes * backward.block[1]  # once for each row of threads
    assert backward.loads.bytes == 2 * x_bytes + weight_bytes == 16 * backward.loads.accesses
    assert backward.stores.bytes == x_bytes + scratch_bytes == 16 * backward.stores.accesses
    assert (columns.loads.bytes, columns.stores.bytes) == (scratch_bytes, 4 * n)

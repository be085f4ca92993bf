"""The functions that a kernel may call. The same tests run in the emulator and on a GPU."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import mpmath
import pytest
import torch
from torch.utils import cpp_extension

from opwright import emulator

# These kernels name no stream, and the tests stay on the default one.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*another result"),
    pytest.mark.filterwarnings("ignore::opwright.emulator.StreamWarning"),
]

FOLDER = Path(__file__).parent / "language"
SOURCES = {path.name: path.read_text() for path in sorted(FOLDER.glob("*.cu"))}
TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "half",
    torch.bfloat16: "nv_bfloat16",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
}
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
each_16_bit_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


class Device:
    def __init__(self, name, load, memory):
        space = f"language_{name}"
        sources = [str(FOLDER / file) for file in ["binding.cpp", *SOURCES]]
        flags = {"extra_cflags": [f"-DNAMESPACE={space}"], "extra_cuda_cflags": ["-std=c++20"]}
        load(space, sources, is_python_module=False, **flags)
        self.operator, self.memory = getattr(torch.ops, space).launch, memory

    def launch(self, kernel, *tensors):
        tensors = [tensor.to(self.memory) for tensor in tensors]
        self.operator(kernel, tensors)
        return [tensor.cpu() for tensor in tensors]

    def rows(self, name, x, y=None, z=None):
        """What each ROW of ROWS(name) gives for these inputs, by the text of its expression."""
        body = re.search(rf"^ROWS\({name}\) {{$(.*?)^}}", "".join(SOURCES.values()), re.M | re.S)
        expressions = re.findall(r"ROW\((.*?)\)(?=;|,\s+ROW)", body[1])
        table = torch.full((len(expressions), len(x)), 54321.0, dtype=torch.float64)
        inputs = [x if tensor is None else tensor for tensor in (x, y, z)]
        *_, table = self.launch(f"{name}_{TYPES[x.dtype]}", *inputs, table)
        return dict(zip(expressions, table, strict=True))


@pytest.fixture(scope="module")
def emulated():
    return Device("emulated", emulator.load, "cpu")


@pytest.fixture(scope="module")
def cuda():
    return Device("cuda", cpp_extension.load, "cuda")


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.getfixturevalue(request.param)


def compare(rows, expected, rtol=0.0, atol=0.0):
    """`expected` has an entry for each row, in the same order."""
    for (expression, row), right in zip(rows.items(), expected, strict=True):
        torch.testing.assert_close(
            row,
            right.double(),
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, expression=expression: f"{expression}: {text}",
        )


def every(dtype):
    """Each bit pattern of a small type."""
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def numbers(dtype):
    """A small type's finite numbers in order, and at each end the next that it would have."""
    values = every(dtype).double()
    values = values[values.isfinite()].unique()
    beyond = 2 * values[-1:] - values[-2]
    return torch.cat([-beyond, values, beyond])


def hard_to_round(dtype):
    """Each number, each tie, and the floats next to those."""
    values = numbers(dtype)
    x = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    infinity = torch.tensor(math.inf)
    special = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-45, -1e-45])
    return torch.cat([x, x.nextafter(infinity), x.nextafter(-infinity), special])


def round_down(x, dtype):
    values = torch.nn.functional.pad(numbers(dtype)[1:-1], (1, 0), value=-math.inf)
    below = values[torch.searchsorted(values, x.double(), right=True) - 1]
    return torch.where(x.isfinite(), below, x.double())


def round_to_nearest(x, dtype):
    """Like `x.to(dtype)`, which for a double rounds twice."""
    below, above = round_down(x, dtype), -round_down(-x, dtype)
    twice = x.to(dtype).double()
    nearest = torch.where(x - below < above - x, below, above)
    return torch.where((x - below == above - x) | (above - below).isinf(), twice, nearest)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "files",
    [
        [*SOURCES.keys() - {"small_floats.cu"}],
        pytest.param(["small_floats.cu"], marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_are_real_cuda(files, tmp_path):
    """Most of nvcc's time goes to the headers, so files share a run. One sets macros for them."""
    (tmp_path / "all.cu").write_text("".join(f'#include "{FOLDER / f}"\n' for f in sorted(files)))
    # Both of nvcc's passes, but neither the assembler nor the host compiler.
    command = ["nvcc", "-cuda", "-arch=compute_80", "-std=c++20", *cpp_extension.COMMON_NVCC_FLAGS]
    command += [f"-I{Path(torch.__file__).parent / 'include'}", "all.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("file", SOURCES)
def test_documented_results(device, file):
    lines = SOURCES[file].splitlines()
    passed, failed = (torch.zeros(len(lines) + 1, dtype=torch.int32) for _ in range(2))
    for kernel in re.findall(r"^CHECKS\((\w+)", SOURCES[file], re.M):
        passed, failed, _ = device.launch(kernel, passed, failed, torch.zeros(256))
    checks = [(n, line.strip()) for n, line in enumerate(lines, 1) if "CHECK(" in line]
    assert checks
    assert not [(n, line) for n, line in checks if failed[n]]
    assert not [(n, line) for n, line in checks if not passed[n]], "these did not run"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_functions(device, dtype):
    x, y, z = torch.rand(3, 60, dtype=torch.float64)
    x, y, z = x.to(dtype), (24 * y - 12).to(dtype), (1e-30**z).to(dtype)

    def exact(x, y, z):
        m = mpmath
        erfcx, root = lambda t: m.exp(t * t) * m.erfc(t), m.sqrt(2)
        norm3, norm4 = m.norm([x, y, z]), m.norm([x, y, z, x])
        return [
            *(1 / m.sqrt(z), m.sign(y) / m.cbrt(abs(y)), 10**y, m.sinpi(y), m.cospi(y)),
            *(m.erfinv(x), m.erfinv(-z), m.erfinv(1 - z), m.erfinv(1 - 2 * x)),
            *(erfcx(-x), erfcx(8 * abs(y))),
            *(m.ncdf(y), root * m.erfinv(2 * x - 1), root * m.erfinv(2 * z - 1)),
            *(m.besseli(0, y), m.besseli(1, y)),
            *(1 / m.hypot(x, y), norm3, 1 / norm3, norm4, 1 / norm4),
        ]

    with mpmath.workdps(60):
        points = torch.stack([x, y, z], 1).tolist()
        expected = [[float(v) for v in exact(*map(mpmath.mpf, point))] for point in points]
    # The largest error that NVIDIA documents for any of these is 8 units in the last place.
    rtol = 8 * torch.finfo(dtype).eps
    compare(device.rows("special", x, y, z), torch.tensor(expected, dtype=torch.float64).T, rtol)


def test_fast_functions(device):
    inputs = torch.rand(2, 500) + 0.5
    x, y = inputs.double()
    expected = [x.exp(), 10**x, x.log(), x.log2(), x.log10(), x.sin(), x.cos(), (x / 2).tan()]
    expected += [x**y, x / y, x / y, x.rsqrt(), x.clamp(0, 1)]
    # In this range, NVIDIA documents a few units in the last place, or 2**-21 absolute.
    compare(device.rows("fast", *inputs), expected, rtol=2**-20, atol=2**-21)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8], ids=str)
def test_every_small_float_is_read(device, dtype):
    compare(device.rows("decoded", every(dtype)), [every(dtype)])


@each_16_bit_type
def test_rounding_to_16_bits(device, dtype):
    x = hard_to_round(dtype)
    nearest, down, up = x.to(dtype), round_down(x, dtype), -round_down(-x, dtype)
    expected = [nearest, torch.where(x > 0, down, up), down, up, nearest, nearest]
    compare(device.rows(f"to_{TYPES[dtype]}", x), expected)


def test_rounding_to_8_bits(device):
    x = torch.cat([hard_to_round(dtype) for dtype in FP8])
    e4m3, e5m2 = (x.clamp(torch.finfo(t).min, torch.finfo(t).max).to(t).float() for t in FP8)
    expected = [e4m3, e4m3.where(x.abs() <= 464, math.nan), e5m2, x.to(torch.float8_e5m2)]
    compare(device.rows("to_fp8", x), expected)


def triples(dtype):
    """Random numbers, and all combinations of some special ones."""
    special = torch.tensor([0, 1, -1, 2.5, torch.finfo(dtype).max, math.inf, -math.inf, math.nan])
    return torch.cat([3 * torch.randn(3, 500), torch.cartesian_prod(*[special] * 3).T], 1).to(dtype)


@each_16_bit_type
def test_16_bit_arithmetic(device, dtype):
    inputs = triples(dtype)
    x, y, z = inputs.double()
    add, sub, mul, fma = (round_to_nearest(v, dtype) for v in (x + y, x - y, x * y, x * y + z))

    def saturated(v):
        return v.nan_to_num(0).clamp(0, 1)

    expected = [row for v in (add, sub, mul) for row in (v, v, saturated(v))]
    expected += [fma, saturated(fma), fma.relu(), x.fmin(y), x.minimum(y), x.fmax(y), x.maximum(y)]
    expected += [-x, x.abs(), add, sub, mul, x.ceil(), x.floor(), x.round(), x.trunc()]
    compare(device.rows("arithmetic", *inputs), expected)


@each_16_bit_type
def test_16_bit_comparisons(device, dtype):
    x, y, z = triples(dtype)
    ordered = [x == y, (x < y) | (x > y), x < y, x <= y, x > y, x >= y]
    unordered = [row | x.isnan() | y.isnan() for row in ordered]
    infinite = x.isposinf().int() - x.isneginf().int()
    compare(device.rows("comparisons", x, y, z), [*ordered, *unordered, x.isnan(), infinite])


@each_16_bit_type
def test_16_bit_maths(device, dtype):
    inputs = (3 * torch.rand(3, 500) + 0.1).to(dtype)
    x, y, _ = inputs.double()
    each = [x.sqrt(), x.rsqrt(), 1 / x, x.exp(), x.exp2(), 10**x, x.log(), x.log2(), x.log10()]
    expected = [row for row in [*each, x.sin(), x.cos()] for _ in range(2)] + [x / y] * 3
    # A GPU rounds the result of a fast function of floats, so the last place may differ.
    compare(device.rows("maths", *inputs), expected, rtol=torch.finfo(dtype).eps, atol=2**-21)


def line_of(file, text):
    lines = SOURCES[file].splitlines()
    return f"{file}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize(
    ("kernel", "kind", "file", "text"),
    [
        ("reduce_twice", "race", "cub.cu", "first + Reduce"),
        ("scan_twice", "race", "cub.cu", "InclusiveSum(2, *out)"),
        ("half_a_tile_reduces", "barrier", "groups.cu", "if (threadIdx.x < 16)"),
        ("reads_one_half_too_many", "out_of_bounds", "small_floats.cu", "(x[threadIdx.x + 1])"),
        ("adds_halves_without_atomics", "race", "small_floats.cu", "*sum = __hadd2"),
        ("loads_a_misaligned_vector", "misaligned", "intrinsics.cu", "__ldg(shifted)"),
        ("reads_beside_an_atomic_sum", "race", "atomics.cu", "atomicAdd(sum, 1.0f)"),
    ],
)
def test_a_fault_is_named_at_the_callers_line(emulated, kernel, kind, file, text):
    with pytest.raises(emulator.KernelFault, match=line_of(file, text)) as caught:
        emulated.launch(kernel, torch.zeros(64))
    assert caught.value.kind == kind


def test_a_barrier_of_the_grid_needs_a_cooperative_launch(emulated):
    with pytest.raises(emulator.KernelFault, match="the launch is not cooperative") as caught:
        emulated.launch("grid_sync", torch.zeros(1))
    assert line_of("groups.cu", "this_grid().sync()") in str(caught.value)

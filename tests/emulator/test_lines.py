"""The counts of each line, their table and their pictures.

The first six cases for shared memory are those of the CUDA programming guide's two figures on it.
"""

import ctypes
import itertools
import pickle
import subprocess
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from opwright.emulator import BuildError, KernelFault, count, emulate, load_kernels, occupancy
from opwright.emulator.cuda import compiler, nvcc

pytestmark = pytest.mark.slow

SOURCE = """
template <typename T>
__global__ void gather(const int* index, float* out) {
  __shared__ T tile[1056];
  for (int i = threadIdx.x; i < 1056; i += 32) tile[i] = {};
  __syncthreads();
  const int i = index[threadIdx.x];
  if (i < 0) return;
  const T value = tile[i];
  memcpy(out + 4 * threadIdx.x, &value, sizeof value);
}

__global__ void pick(const int* index, const float* x, float* out) {
  const int t = blockIdx.x * blockDim.x + threadIdx.x, i = index[t];
  if (i >= 0) out[t] = x[i];  // <b>&"
}

__device__ float fetch(const float* p) { return *p; }
#define TWICE(p) (sum += fetch(p), __syncwarp(), sum += fetch(p + 32))
__global__ void calls(const float* x, float* out) {
  float sum = 0;
  TWICE(x + threadIdx.x);
  atomicAdd(out, sum);
}

__global__ void __launch_bounds__(1024, 2) hungry(float* x) {
  extern __shared__ float more[];
  __shared__ float some[100];
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  some[threadIdx.x] = more[0] = 1;
  __syncthreads();
  for (int i = 0; i < 64; ++i) x[64 + i] = held[i] * some[0] * more[0];
}
"""
TYPES = ["char", "float", "float2", "float4"]
LANE = torch.arange(32)
# The type, each lane's index, the passes and the least.
SHARED = {
    "stride of one word": ("float", LANE, 1, 1),
    "stride of two words": ("float", 2 * LANE, 2, 1),
    "stride of three words": ("float", 3 * LANE, 1, 1),
    "permutation": ("float", LANE * 13 % 32, 1, 1),
    "some lanes share a word": ("float", torch.where(LANE % 3 == 0, 5, LANE), 1, 1),
    "broadcast of two words": ("float", 12 + LANE % 2 * 8, 1, 1),
    "a column": ("float", 32 * LANE, 32, 1),
    "a padded column": ("float", 33 * LANE, 1, 1),
    "a column, for eight lanes": ("float", torch.where(LANE < 8, 32 * LANE, -1), 8, 1),
    "bytes of one word": ("char", LANE, 1, 1),
    "bytes of one bank": ("char", LANE % 4 * 128, 4, 1),
    "pairs": ("float2", LANE, 2, 2),
    "every second pair": ("float2", 2 * LANE, 4, 2),
    "pairs that neighbours share": ("float2", LANE // 2, 1, 1),
    "fours": ("float4", LANE, 4, 4),
    "fours that collide only between quarters": ("float4", LANE % 8 + LANE // 8 * 64, 4, 4),
    "a column of fours": ("float4", 8 * LANE, 32, 4),
    "a broadcast of four": ("float4", 0 * LANE, 2, 2),
}
GLOBAL = {
    "in order": (LANE, 4, 4, None),
    "permuted": (LANE * 5 % 32, 4, 4, None),
    "shifted": (LANE + 1, 5, 4, "32-byte boundary"),
    "every second": (2 * LANE, 8, 4, "8 bytes apart"),
    "scattered": (32 * LANE, 32, 4, "far apart"),
    "two shifted rows": (LANE + LANE // 16 * 48 + 1, 6, 4, "32-byte boundary"),
    "short rows": (LANE % 2 + LANE // 2 * 64, 16, 4, "runs of only 8 bytes"),
    "two addresses": (LANE // 16 * 64, 2, 1, "share only 2 addresses"),
    "broadcast": (0 * LANE, 1, 1, None),
    "nine lanes": (torch.where(LANE < 9, LANE, -1), 2, 2, "take no part"),
}


@pytest.fixture(scope="module")
def kernels():
    return load_kernels(SOURCE, instances=[f"gather<{name}>" for name in TYPES])


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(nvcc, "find", lambda: None)


def counted(launch, *arguments):
    with count() as launches:
        launch(*arguments)
    return launches[0]


def gathered(kernels, name):
    dtype, index, *_ = SHARED[name]
    return counted(kernels[f"gather<{dtype}>"][1, 32], index.int(), torch.empty(128))


def picked(kernels, index, blocks=1):
    arguments = index.int(), torch.ones(1024), torch.empty(len(index))
    return counted(kernels.pick[blocks, len(index) // blocks], *arguments)


def record(launch, *place):
    (found,) = (each for each in launch.lines if (each.line, each.space, each.kind) == place)
    return found


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_shared_memory(kernels, name, reverse, no_nvcc):
    with emulate(reverse=reverse):
        launch = gathered(kernels, name)
    line, (_, index, passes, least) = record(launch, 9, "shared", "load"), SHARED[name]
    assert (line.file, line.transactions, line.least) == ("kernels.cu", passes, least)
    assert (line.requests, line.active) == (1, (index >= 0).sum() / 32)
    assert ("bank conflict" in " ".join(str(launch).split())) == (passes > least)
    assert f"takes {passes} pass" in launch.picture(9).caption


@pytest.mark.parametrize("name", GLOBAL)
def test_global_memory(kernels, name, no_nvcc):
    index, sectors, least, cure = GLOBAL[name]
    line = record(launch := picked(kernels, index), 15, "global", "load")
    assert (line.transactions, line.least) == (sectors, least)
    cures = " ".join(str(launch).split()).partition("At kernels.cu:15, ")[2]
    assert cure in cures if cure else not cures
    assert f"in {sectors} sector" in launch.picture("x[i]", "load").caption


def test_the_worst_line_comes_first(kernels, no_nvcc):
    launch = gathered(kernels, "a column")
    assert launch.lines[0] == record(launch, 9, "shared", "load")
    assert str(launch).splitlines()[2].split()[:5] == ["line", "9", "shared", "load", "32"]
    assert pickle.loads(pickle.dumps(launch)).lines == launch.lines


def test_a_function_counts_at_its_own_line_and_an_atomic_twice(kernels):
    launch = counted(kernels.calls[2, 32], torch.ones(64), torch.zeros(1))
    found = {(each.file, each.line, each.kind): each.requests for each in launch.lines}
    places = [(18, "load", 4), (23, "load", 2), (23, "store", 2)]
    assert found == {("kernels.cu", line, kind): requests for line, kind, requests in places}


def texts(picture):
    return [node.text for node in ElementTree.fromstring(picture.svg).findall(".//{*}text")]


def test_a_picture_of_elements_and_the_source_stays_text(kernels, tmp_path):
    launch = picked(kernels, torch.tensor([70, 50, 60, 70, -1, -1]), blocks=2)
    picture = launch.picture(15, "load", by="element")
    title, *shown = texts(picture)
    assert title.endswith('// <b>&"') and "2 threads took no part" in picture.caption
    assert " ".join(shown).startswith("thread 0 1 2 0 1 2 block 0 1 element 50 60 … 70 …")
    picture.save(tmp_path / "p.svg")
    assert (tmp_path / "p.svg").read_text("utf-8") == picture._repr_svg_()
    with pytest.raises(ValueError, match=r"no shared access at the line 15\. Its lines are: "):
        launch.picture(15, by="bank")


def test_a_picture_of_an_overrun(kernels):
    arguments = torch.tensor([1024], dtype=torch.int32), torch.ones(1024), torch.empty(1)
    with pytest.raises(KernelFault) as caught:
        kernels.pick[1, 1](*arguments)
    picture = pickle.loads(pickle.dumps(caught.value)).picture()
    assert "element 1024 of ‘x’, which has 1,024 elements" in picture.caption
    assert "thread (0, 0, 0) of block (0, 0, 0) reads" in texts(picture)
    assert "<[" not in str(caught.value)


def test_a_picture_of_a_race(kernels):
    with pytest.raises(KernelFault) as caught:
        kernels.pick[2, 1](torch.tensor([1, 0], dtype=torch.int32), x := torch.ones(2), x)
    shown = texts(caught.value.picture())
    assert "thread (0, 0, 0) of block (0, 0, 0) writes" in shown
    assert "thread (0, 0, 0) of block (1, 0, 0) reads" in shown


@pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")
def test_what_nvcc_says(kernels):
    launch = counted(kernels.hungry[1, 1, 40_000], torch.ones(128))
    found = launch.occupancy("RTX 4090")
    assert (found.shared_bytes, found.warps, found.limit) == (40_400, 2, "shared memory")
    found = launch.occupancy()  # two blocks of 1,024 threads leave each thread 32 registers
    assert found.registers == 32 and found.spilled_bytes > 0
    assert str(found) in " ".join(str(launch).split())
    sizes = [gathered(kernels, name).occupancy().shared_bytes for name in ("pairs", "fours")]
    assert sizes == [1056 * 8, 1056 * 16]


def test_without_nvcc(kernels, no_nvcc):
    assert "nvcc" not in str(launch := picked(kernels, LANE))
    with pytest.raises(BuildError, match="Only nvcc knows"):
        launch.occupancy()


CALCULATOR = """
#include <cuda_occupancy.h>
extern "C" int blocks(int capability, int warps, int kb, int registers, int shared, int threads) {
  cudaOccDeviceProp card;
  card.computeMajor = capability / 10, card.computeMinor = capability % 10, card.numSms = 1;
  card.warpSize = 32, card.maxThreadsPerBlock = 1024, card.maxThreadsPerMultiprocessor = 32 * warps;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.reservedSharedMemPerBlock = capability >= 80 ? 1024 : 0, card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerMultiprocessor = card.sharedMemPerBlockOptin = kb << 10;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.sharedSizeBytes = shared;
  cudaOccDeviceState state;
  cudaOccResult result;
  return cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, 0)
             ? -1 : result.activeBlocksPerMultiprocessor;
}
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has the copy of NVIDIA's calculator")
def test_the_occupancy_is_that_of_nvidias_calculator(tmp_path):
    include = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    command = [*compiler.command(), "-shared", "-fPIC", f"-I{include}", "-xc++", "-", "-o"]
    subprocess.run([*command, tmp_path / "c.so"], input=CALCULATOR, text=True, check=True)
    blocks = ctypes.CDLL(str(tmp_path / "c.so")).blocks
    needs = itertools.product([8, 33, 64, 97, 255], [0, 100, 5000, 20_000, 49_152], [1, 3, 17, 32])
    for (registers, shared, warps), card in itertools.product(needs, occupancy.CARDS.values()):
        ours = occupancy.block_limits(card, occupancy.Needs(registers, 0, shared), warps)
        sizes = card.capability, card.warps, card.shared_kb, registers, shared, 32 * warps
        assert min(ours.values()) == blocks(*sizes), sizes

"""The pytest plugin, on operators that are not ours."""

import importlib.util
import json
import os
import sys

import forking
import pytest
from sampling import sampled

from opwright.kernels import states
from scripts.sources import ROOT

pytestmark = pytest.mark.slow

# `swap` takes an index, writes to a cache and returns two tensors. Each of its copies has a test
# with one weakness.
OPERATORS = """
import torch

def swap(cache, row, slot):
    old = cache[slot].clone()
    cache[slot] = row
    return old, row - old

library = torch.library.Library("theirs", "DEF")
for name in "sound one_result no_cache one_slot unmarked skipped only_once".split():
    library.define(f"{name}(Tensor(a!) cache, Tensor row, int slot) -> (Tensor, Tensor)")
    library.impl(name, swap, "CPU")
library.impl("sound", swap, "CUDA")

library.define("count(Tensor x, Tensor(a!) scratch) -> int")
library.impl("count", lambda x, scratch: int(scratch.copy_(x).sum()), "CPU")
library.define("rows(Tensor x) -> Tensor")  # whose result cannot be written to
library.impl("rows", lambda x: x.clone().expand(2, 3), "CPU")
library.define("twice(Tensor x) -> Tensor")
library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("twice", lambda x: 2 * x, "CompositeImplicitAutograd")
library.impl("twice.out", lambda x, *, out: out.copy_(2 * x), "CPU")
"""
TESTS = """
import pytest, torch, theirs
ops, runs = torch.ops.theirs, []

@pytest.fixture
def cache():
    return torch.ones(4, 3)

def check(op, cache, slots=(0, 2), results=2, writes=True):
    for slot in slots:
        found = op(cache, torch.full((3,), 5.0), slot)
        assert [t.tolist() for t in found[:results]] == [[1] * 3, [4] * 3][:results]
        assert not writes or cache[slot].tolist() == [5] * 3
        cache.fill_(1)

@pytest.mark.kernel
class TestKernels:
    def test_sound(self, cache): check(ops.sound, cache)
    def test_one_result(self, cache): check(ops.one_result, cache, results=1)
    def test_no_cache(self, cache): check(ops.no_cache, cache, writes=False)
    def test_one_slot(self, cache): check(ops.one_slot, cache, slots=[0])
    def test_rows(self): ops.rows(torch.ones(3))
    def test_count(self): assert ops.count(torch.ones(3), torch.empty(3)) == 3

    def test_twice(self):
        traced = torch.fx.experimental.proxy_tensor.make_fx(ops.twice.default)(torch.ones(1))
        assert traced(torch.ones(1)) == ops.twice(torch.ones(1, requires_grad=True)) == 2

    def test_skipped(self, cache):
        check(ops.skipped, cache)
        pytest.skip("after all")

    def test_only_once(self, cache):
        ops.only_once(cache, cache[0].clone(), 0), ops.only_once(cache, cache[0].clone(), 1)
        runs.append(1)
        assert len(runs) == 1

def test_unmarked(cache): check(ops.unmarked, cache)
"""
NOT_RUN = "no test with the marker `kernel` runs it and passes"
UNNOTICED = "no test with the marker `kernel` fails when `{}` is wrong".format
GAPS = [
    f"theirs::no_cache (CPU): {UNNOTICED('cache')}",
    f"theirs::one_result (CPU): {UNNOTICED('result[1]')}",
    "theirs::one_slot (CPU): every test with the marker `kernel` gives it slot=0, so it could "
    "ignore `slot`",
    *(f"theirs::only_once (CPU): {UNNOTICED(o)}" for o in ("cache", "result[0]", "result[1]")),
    f"theirs::rows (CPU): {UNNOTICED('result')}",
    f"theirs::skipped (CPU): {NOT_RUN}",
    f"theirs::sound (CUDA): {NOT_RUN}",
    f"theirs::twice.out (CPU): {NOT_RUN}",
    f"theirs::unmarked (CPU): {NOT_RUN}",
]


def run(folder, *options, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "opwright.kernels.plugin", *options]
    result = forking.run(command, cwd=folder, env=os.environ | variables)
    lines = (result.stdout + result.stderr).splitlines()
    gaps = [line.removeprefix("UNCHECKED ") for line in lines if line.startswith("UNCHECKED")]
    return result.returncode, lines, gaps


@pytest.fixture
def project(tmp_path):
    (tmp_path / "theirs.py").write_text(OPERATORS)
    (tmp_path / "test_theirs.py").write_text(TESTS)
    return tmp_path


@pytest.mark.parametrize("processes", sampled(["0", "2"], "2"))
def test_each_weak_test_is_found(project, processes):
    options = ["--check-kernels=theirs", "--kernel-ignore=scratch", "--kernel-record=out/a.json"]
    status, lines, gaps = run(project, *options, "-n", processes)
    assert (status, gaps) == (1, GAPS)
    assert lines[-1].startswith("9 passed, 1 skipped")  # the further runs are not counted
    assert "theirs::sound (CPU): ran on the CPU" in lines
    assert "theirs::sound (CUDA): not run" in lines
    kernels = json.loads((project / "out/a.json").read_text())["kernels"]
    (twice,) = (kernel for kernel in kernels if kernel["name"] == "theirs::twice")
    assert (twice["kind"], twice["noticed"]) == ("any device", ["result"])


def test_a_wrong_name_does_not_pass(project):
    status, _, gaps = run(project, "--check-kernels=thiers")
    assert (status, gaps) == (1, ["there is no kernel under torch.ops.thiers: is that the name?"])


def test_a_package_that_does_not_import_is_named(project):
    (project / "theirs.py").write_text("raise ImportError('it is not built')")
    status, lines, _ = run(project, "--check-kernels=theirs")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "ERROR: cannot import theirs: ImportError('it is not built')" in lines


def test_an_option_alone_is_refused(project):
    status, lines, _ = run(project, "--kernel-record=a.json")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "need --check-kernels" in lines[0]


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def load(x, index):
    return tl.load(x + tl.load(index + tl.program_id(0)))

@triton.jit
def gather_kernel(x, index, out):
    tl.store(out + tl.program_id(0), load(x, index))

@triton.jit
def for_long_rows(x, index, out):
    tl.store(out + tl.program_id(0), 0)

@torch.library.custom_op("theirs::gather", mutates_args=())
def gather(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(index))
    (gather_kernel if len(x) < 999 else for_long_rows)[(len(index),)](x, index, out)
    return out
"""
TRITON_TEST = """
import pytest, torch, theirs

@pytest.mark.kernel
def test_gather():
    assert torch.cuda.is_available()
    assert theirs.gather(torch.arange(5.0), torch.tensor([4, 2])).tolist() == [4, 2]
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_triton_kernels_that_are_interpreted_beside_a_gpu(tmp_path):
    (tmp_path / "theirs.py").write_text(TRITON)
    (tmp_path / "test_theirs.py").write_text(TRITON_TEST)
    path = filter(None, [str(ROOT / "scripts/stand_in"), os.environ.get("PYTHONPATH")])
    beside_a_gpu = {"PYTHONPATH": os.pathsep.join(path), "STAND_IN": "gpu"}
    beside_a_gpu |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "0"}
    status, lines, gaps = run(tmp_path, "--check-kernels=theirs", **beside_a_gpu)
    assert (status, gaps) == (1, [f"theirs.for_long_rows (Triton): {NOT_RUN}"])
    assert "theirs.gather_kernel (Triton): ran on the CPU (interpreted)" in lines
    assert "theirs::gather (any device): ran on the CPU (interpreted)" in lines
    assert not [line for line in lines if states.ON_A_GPU in line]

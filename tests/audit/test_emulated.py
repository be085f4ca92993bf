"""CUDA and Triton sources, audited with no GPU."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from audit_operators import randn

from opwright import audit, audit_tests, emulator
from opwright.emulator.device.gpu import PROPERTIES
from opwright.emulator.faults import Kind

pytestmark = pytest.mark.slow

X = randn(4, 8)
SOURCE = Path(__file__).with_name("audit_kernels.cu")


def failures(*arguments, **options):
    report = audit(*arguments, purpose="inference", **options)
    return {failure.check: failure for failure in report.failures}


def fixed(function, *flags):
    """The audit would also try the other value of each flag, which plants or repairs a fault."""
    return lambda *arguments: function(*arguments, *flags)


@pytest.fixture(scope="module")
def cuda():
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    return emulator.load("audit_kernels", SOURCE)


def test_a_missing_barrier_is_one_finding(cuda):
    report = audit(cuda.row_sum, [(X, False)], lambda x, _: x.sum(1))
    (failure,) = report.failures
    assert failure.check == "kernel_fault" and "row_sum_kernel" in failure.message
    assert "barrier" in failure.hint and "audit_kernels.cu:" in failure.actual
    assert report["sizes"].cause == "kernel_fault"
    assert report.operator == "row_sum"


def test_a_fault_behind_the_other_value_of_a_flag(cuda):
    found = failures(cuda.row_sum, [(X, True)], lambda x, _: x.sum(1))
    assert list(found) == ["kernel_fault"] and "arg1=False" in found["kernel_fault"].input


FLAWS = {
    "none": (None, ""),
    "stream": ("kernel_fault", "not launched on PyTorch's current stream"),
    "shift": ("kernel_fault", "shifts by the type's width"),
    "assertion": ("kernel_fault", "`width <= 1024` failed"),
    "unsigned read": ("large_offsets", "near the end of arg0"),
    "unsigned write": ("large_offsets", "near the end of output"),
    "unsigned loop": ("large_offsets", "a loop that ends"),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_faults_that_leave_the_samples_result_right(cuda, flaw):
    check, text = FLAWS[flaw]
    op, only = (
        fixed(cuda.by_rows, list(FLAWS).index(flaw)),
        ["sizes", "large_offsets", "kernel_fault"],
    )
    report = audit(op, [(X,)], lambda x: 2 * x, purpose="inference", only=only)
    assert [failure.check for failure in report.failures] == [check] * bool(check), report
    if check:
        assert text in report[check].expected + report[check].actual
    else:
        assert not [finding for finding in report.findings if finding.unchecked], report


def test_a_sound_binding_passes(cuda):
    report = audit(fixed(cuda.row_sum, True), [(X,)], lambda x: x.sum(1), purpose="inference")
    assert report.ok, report
    for check in ("layouts", "sizes", "edge_cases", "large_offsets", "kernel_fault"):
        assert report.outcomes[check] == "passed", report


def test_a_race_that_needs_a_repeated_index(cuda):
    def reference(src, index, size):
        zeros = src.new_zeros(size, src.shape[1])  # It takes -1, at which the kernel asserts.
        return zeros.index_put((index,), src, accumulate=True)

    sample = (X, torch.tensor([5, 0, 2, 1]), 6)
    found = failures(fixed(cuda.scatter, False), [sample], reference)
    assert list(found) == ["kernel_fault"] and "kind race" in found["kernel_fault"].message
    assert not failures(fixed(cuda.scatter, True), [sample], reference)


@pytest.mark.parametrize("wide", [(False, True), (True, False), (True, True)], ids=str)
def test_a_32_bit_index_or_count(cuda, wide):
    found = failures(fixed(cuda.twice, *wide, True), [(X,)], lambda x: 2 * x)
    assert list(found) == ([] if all(wide) else ["large_offsets"])


def test_a_32_bit_index_in_the_backward(cuda):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: cuda.twice(x, True, True, True))
        backward = staticmethod(lambda ctx, grad: cuda.twice(grad, False, True, True))

    assert not audit(Twice, [(X,)], only="large_offsets").ok
    assert audit(Twice, [(X,)], only="large_offsets", purpose="inference").ok


def test_in_pytest_a_fault_fails_one_test_whichever_are_selected(cuda):
    for first, second in [("kernel_fault", "sizes"), ("sizes", "layouts")]:
        test = audit_tests(cuda.row_sum, [(X, False)])
        assert test.pytestmark[0].args[1][0] == "kernel_fault"
        with pytest.raises(pytest.fail.Exception, match="kind race"):
            test(first)
        with pytest.raises(pytest.skip.Exception, match="until the kernel_fault check passes"):
            test(second)


def test_a_fault_that_follows_from_ignored_strides_is_folded(cuda):
    assert list(failures(fixed(cuda.twice, True, True, False), [(X,)], lambda x: 2 * x)) == [
        "layouts"
    ]


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(cache, values, slots, width, stride, WIDE: tl.constexpr, MASK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64 if WIDE else tl.int32)
    for start in range(0, width, 1024):
        at = start + tl.arange(0, 1024)
        inside = at < (width if MASK else width + 1)
        value = tl.load(values + row * width + at, at < width)
        tl.store(cache + slot * stride + at, value, inside & (slot >= 0))

def write(cache, values, slots, wide=True, mask=True):
    assert cache.stride(1) == 1 and values.shape == (len(slots), cache.shape[1])
    values, slots = values.contiguous(), slots.contiguous()
    kernel[(len(slots),)](cache, values, slots, cache.shape[1], cache.stride(0), wide, mask)

def reference(cache, values, slots, **options):
    cache[slots[slots >= 0]] = values[slots >= 0]

@triton.jit
def halve(x, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < count) / 2, at < count)

def tuned(restore):
    configs = [triton.Config({"BLOCK": block}) for block in (4096, 8192)]
    tuner = triton.autotune(configs, ["count"], restore_value=restore)(halve)
    def launch(x):
        tuner[lambda config: (triton.cdiv(x.numel(), config["BLOCK"]),)](x, x.numel())
    return launch

def doubling(blocks, width=None):
    tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], [])(double)
    def launch(x):
        out = torch.empty_like(x := x.contiguous())
        tuner[lambda config: (triton.cdiv(x.numel(), width or config["BLOCK"]),)](x, out, x.numel())
        return out
    return launch

@triton.jit
def double(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * 2, at < count)

@triton.jit
def gram(x, out, count, SIDE: tl.constexpr, PRECISION: tl.constexpr):
    i, total = tl.arange(0, SIDE), tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, count, SIDE):
        inside = (i[:, None] < 4) & (start + i < count)
        tile = tl.load(x + i[:, None] * count + start + i, inside, 0.0)
        total = tl.dot(tile, tile.T, total, input_precision=PRECISION)
    tl.store(out + i[:, None] * 4 + i, total, (i[:, None] < 4) & (i < 4))

def products(*sides, precision="ieee"):
    tuner = triton.autotune([triton.Config({"SIDE": side}) for side in sides], [])(gram)
    def launch(x):
        tuner[(1,)](x, out := x.new_empty(4, 4), x.shape[1], PRECISION=precision)
        return out
    return launch

def cases():
    sample = [torch.randn(9, 6, device="cuda"), torch.randn(3, 6, device="cuda")]
    sample.append(torch.tensor([8, 0, 5], device="cuda"))
    return [(write, [(*sample, {"mask": mask})], reference) for mask in (True, False)]
"""
CACHE = (randn(9, 6), randn(3, 6), torch.tensor([8, 0, 5]))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    pytest.importorskip("triton", reason="needs Triton")
    path = tmp_path_factory.mktemp("triton") / "launchers.py"
    path.write_text(TRITON)
    return path


@pytest.fixture(scope="module")
def launchers(source):
    spec = importlib.util.spec_from_file_location("launchers", source)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_bare_triton_launcher_needs_no_option(launchers):
    checks = ["reference", "edge_cases", "mutation", "large_offsets"]
    report = audit(fixed(launchers.write), [CACHE], launchers.reference, only=checks)
    assert {report.outcomes[name] for name in checks} == {"passed"}, report
    with pytest.raises(TypeError, match="Pass the function that launches it"):
        audit(launchers.kernel, [CACHE])


def test_a_slot_that_overflows(launchers):
    sample = (*CACHE, {"wide": False})
    found = failures(launchers.write, [sample], launchers.reference, only="large_offsets")
    assert "32-bit offset that wrapped" in found["large_offsets"].actual


def test_an_autotuner_that_repeats_an_update(launchers):
    options = {"only": "reference", "emulate": True}
    found = failures(launchers.tuned(None), [(X,)], lambda x: x / 2, **options)
    assert "restore_value" in found["reference"].hint
    assert not failures(launchers.tuned(["x"]), [(X,)], lambda x: x / 2, **options)


@pytest.mark.parametrize("blocks", [(2048, 4096), (4096, 8192, 2048)])
@pytest.mark.parametrize("reference", [lambda x: 2 * x, None])
def test_a_bad_config_is_named_wherever_it_stands(launchers, blocks, reference):
    found = failures(launchers.doubling(blocks, 4096), [(X,)], reference, only=["sizes", "configs"])
    assert list(found) == ["configs"] and "{'BLOCK': 2048}" in found["configs"].message
    assert not failures(launchers.doubling(blocks), [(X,)], reference, only="configs")


def test_a_kernel_needs_one_config_that_fits_a_common_gpu(launchers):
    found = failures(launchers.products(128, precision="tf32"), [(X,)], only="shared_memory")
    assert "kernel gram needs more shared memory" in found["shared_memory"].message
    assert not failures(launchers.products(128, 16, precision="tf32"), [(X,)], only="shared_memory")


def test_a_launcher_that_asks_about_its_gpu_is_told_of_the_common_one(launchers):
    def launch(x):
        side = 128 if PROPERTIES.shared_memory_per_block_optin > 150_000 else 16
        return launchers.products(side, precision="tf32")(x)

    assert not failures(launch, [(X,)], only="shared_memory")


def test_an_error_from_tf32_says_so(launchers):
    arguments = [(X,)], lambda x: x @ x.T
    assert not failures(launchers.products(16), *arguments, only="reference")
    found = failures(launchers.products(16, precision=None), *arguments, only="reference")
    assert 'input_precision="ieee"' in found["reference"].notes[0]


def test_the_command_takes_cases_that_were_written_for_a_gpu(source):
    command = [sys.executable, "-m", "opwright", "audit", f"{source}:cases", "--emulate", "--json"]
    result = subprocess.run([*command, "--only", "reference"], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    sound, faulty = json.loads(result.stdout)["reports"]
    assert sound["ok"]
    (failure,) = [finding for finding in faulty["findings"] if finding["outcome"] == "failed"]
    assert failure["check"] == "kernel_fault" and "out_of_bounds" in failure["message"]


@pytest.mark.parametrize("kernel", ["scale", ""])
@pytest.mark.parametrize("kind", get_args(Kind))
def test_a_fault_that_keeps_only_its_text_is_no_refusal(kind, kernel):
    def backward_in_cpp(grad):
        raise RuntimeError(str(emulator.KernelFault(kind, kernel, "it went wrong")))

    def double(x):
        if (y := 2 * x).requires_grad:
            y.register_hook(backward_in_cpp)
        return y

    (failure,) = audit(double, [(X,)], lambda x: 2 * x, only=["reference", "backward"]).failures
    assert f"a fault of kind {kind}" in failure.message

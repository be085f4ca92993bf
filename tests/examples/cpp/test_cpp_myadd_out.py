import itertools

import pytest
import torch
from contract import Functional
from helpers import DTYPES, LAYOUTS, all_dtypes, all_layouts
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close

from extension_cpp import ops

op = torch.ops.extension_cpp.myadd_out.default


@pytest.mark.kernel
@all_dtypes
def test_sizes(backend, dtype):
    for shape in [(), *Functional.sizes]:
        a, b, out = torch.randn(3, *shape, dtype=dtype, device=backend)
        assert ops.myadd_out(a, b, out) is None
        assert torch.equal(out, a + b)


@pytest.mark.kernel
@all_layouts
def test_layouts(backend, layout):
    a, b, out = torch.randn(3, 2, 3, 4, 5, device=backend)
    a = layout(a)
    for name in ["contiguous", "transposed", "gapped", "misaligned", "channels_last"]:
        target = LAYOUTS[name](out.clone())
        strides = target.stride()
        ops.myadd_out(a, b, target)
        assert torch.equal(target, a + b)
        assert target.stride() == strides


@pytest.mark.kernel
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "gapped"])
def test_out_may_be_an_input(backend, layout):
    a, b = map(LAYOUTS[layout], torch.randn(2, 5, 67, device=backend))
    expected = 2 * (a + b)
    ops.myadd_out(a, b, a)
    ops.myadd_out(a, a, a)
    assert torch.equal(a, expected)


@pytest.mark.kernel
def test_only_out_is_written(backend):
    ours = torch.randn(3, 38, device=backend)
    expected = ours.clone()
    for add, t in [(ops.myadd_out, ours), (lambda a, b, out: torch.add(a, b, out=out), expected)]:
        add(t[0, ::2], t[1, ::2], t[0, 1::2])  # interleaved with an input
        add(t[0, :17], t[0, 17:34], t[1, 3:20])
    assert torch.equal(ours, expected)


def test_broadcasting_promotion_and_casting(device):
    for a_dtype, b_dtype, out_dtype in itertools.product(DTYPES, repeat=3):
        a, b = (
            torch.randn(3, 1, dtype=a_dtype, device=device),
            torch.randn(5, dtype=b_dtype, device=device),
        )
        out = torch.zeros(3, 5, dtype=out_dtype, device=device)
        ops.myadd_out(a, b, out)
        assert torch.equal(out, (a + b).to(out_dtype))


def test_an_empty_out_may_have_a_stride_of_zero(device):
    for where in (device, "meta"):
        a, out = torch.ones(0, 7, device=where), torch.empty_strided((0, 7), (0, 0), device=where)
        assert ops.myadd_out(a, a, out) is None


BAD_CALLS = {
    "partial overlap": lambda t: (t[0, :-1], t[1, :-1], t[0, 1:]),
    "a partial overlap": lambda t: (t.t(), t, t),
    "got a partial overlap": lambda t: (t, t[0], t),
    "elements overlap": lambda t: (t[0], t[1], t[2, :1].expand(4)),
    r"out to have shape \[4\], but got \[3\]": lambda t: (t[0], t[1], t[2, :3]),
    r"out to have shape \[4\], but got \[0\]": lambda t: (t[0], t[1], t[2, :0]),
    "requires grad": lambda t: (t[0].clone().requires_grad_(), t[1], t[2]),
    "one of the arguments requires grad": lambda t: (t[0], t[1], t[2].detach().requires_grad_()),
    "but got torch.int32": lambda t: (t[0], t[1], t[2].view(torch.int32)),
    "but got meta": lambda t: (t[0], t[1], t[2].to("meta")),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_refused_call_changes_nothing(device, complaint):
    t = torch.randn(4, 4, device=device)
    before = t.clone()
    with pytest.raises(RuntimeError, match=f"extension_cpp::myadd_out: .*{complaint}"):
        ops.myadd_out(*BAD_CALLS[complaint](t))
    assert torch.equal(t, before)
    assert t._version == 0


@pytest.mark.parametrize("complaint", list(BAD_CALLS)[3:])
def test_the_fake_refuses_too(complaint):
    with FakeTensorMode(), pytest.raises(RuntimeError, match=complaint):
        ops.myadd_out(*BAD_CALLS[complaint](torch.empty(4, 4)))


def test_tangents_are_refused(device):
    a, b, out = torch.randn(3, 4, device=device)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has a tangent"):
        ops.myadd_out(forward_ad.make_dual(a.clone(), b.clone()), b, out)


def test_no_grad_may_write_to_a_parameter(device):
    parameter = torch.ones(4, device=device, requires_grad=True)
    with torch.no_grad():
        ops.myadd_out(parameter, parameter, parameter)
    assert parameter.tolist() == [2] * 4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_notices_the_write(device, mode):
    x, saved = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (x * saved).sum()
    with mode():
        ops.myadd_out(saved, saved, saved)
    assert saved._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(device):
    with torch.inference_mode():
        out = torch.ones(4, device=device)
        ops.myadd_out(out, out, out)
    with pytest.raises(RuntimeError, match="inference tensor outside inference mode"):
        ops.myadd_out(out, out, out)
    assert out.tolist() == [2] * 4


@pytest.mark.slow
def test_a_view_under_compile(device):
    def update(a, b, buffer):
        ops.myadd_out(a, b, buffer[:, 1])

    torch.compiler.reset()
    compiled = torch.compile(update, fullgraph=True, dynamic=True)
    for n in (5, 9):
        a, b, buffer = (torch.randn(s, device=device) for s in [(n,), (n,), (n, 3)])
        expected = torch.stack([buffer[:, 0], a + b, buffer[:, 2]], 1)
        compiled(a, b, buffer)
        assert_close(buffer, expected)
        assert buffer._version > 0

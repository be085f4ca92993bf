import io
import re
import sys
import weakref
from functools import partial

import launches
import pytest
import torch
import torch.nn.functional as F
import triton
from contract import TRANSFORMS, Module
from helpers import LAYOUTS, all_dtypes, all_layouts, leaves
from sampling import sampled
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from triton_contract import vectorised

from extension_triton import ops
from opwright.kernels.targets import TARGETS

op = torch.ops.extension_triton.attention.default
backward_op = torch.ops.extension_triton.attention_backward.default
KERNELS = ["attention_kernel", "attention_grad_q_kernel", "attention_grad_kv_kernel"]
both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def built_in(q, k, v, causal=False):
    with sdpa_kernel(SDPBackend.MATH):  # the one that has every dtype and derivative
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def shapes(queries, keys, width, v_width, heads=(1, 2)):
    return (*heads, queries, width), (*heads, keys, width), (*heads, keys, v_width)


def inputs(device, *sizes, dtype=torch.float32, **options):
    return [torch.randn(s, dtype=dtype, device=device) for s in shapes(*sizes, **options)]


def assert_near(actual, exact):
    """Within a few steps of the dtype, at the size of the largest element or of the inputs. The
    weights are rounded before they multiply, as in PyTorch's own fused kernels."""
    largest = max(1, exact.abs().max().item()) if exact.numel() else 0
    steps = 2 if actual.element_size() == 2 else 32
    atol = steps * torch.finfo(actual.dtype).eps * largest
    assert_close(actual.double(), exact, rtol=0, atol=atol)


def assert_matches(function, tensors, causal=False, grad_layout=lambda t: t):
    ours, exact = leaves(tensors), leaves(tensors, torch.float64)
    result, expected = function(*ours), built_in(*exact, causal)
    assert result.dtype == tensors[0].dtype
    assert_near(result, expected)
    grad = grad_layout(torch.randn_like(result))
    wanted = torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True)
    for pair in zip(torch.autograd.grad(result, ours, grad), wanted, strict=True):
        assert_near(*pair)


@pytest.mark.kernel
@all_dtypes
@both_masks
def test_it_is_the_built_in(backend, dtype, causal):
    block = 128 // dtype.itemsize
    for sizes in [
        (1, 1, 1, 1),
        (block, block, 16, 128),
        (block + 1, 2 * block + 3, 127, 33),
        (2 * block + 1, block - 1, 40, 80),
    ]:
        tensors = inputs(backend, *sizes, dtype=dtype, heads=(1, 1))
        assert_matches(partial(ops.attention, causal=causal), tensors, causal)


@pytest.mark.kernel
@both_masks
def test_empty_tensors(backend, causal):
    cases = [inputs(backend, 3, 5, 4, 6, heads=heads) for heads in [(0, 2), (2, 0)]]
    for sizes in [(0, 5, 4, 6), (3, 0, 4, 6), (3, 5, 0, 6), (3, 5, 4, 0), (3, 5, 0, 0)]:
        cases.append(inputs(backend, *sizes))
    for tensors in cases:
        assert_matches(partial(ops.attention, causal=causal), tensors, causal)


@pytest.mark.kernel
@all_layouts
def test_layouts(backend, layout):
    tensors = inputs(backend, 5, 7, 3, 4, heads=(2, 2))
    assert_matches(ops.attention, [layout(t) for t in tensors], grad_layout=layout)


@pytest.mark.kernel
@all_dtypes
def test_scores_that_exp_would_overflow(backend, dtype):
    q, k, v = inputs(backend, 2, 150, 1, 3, dtype=dtype, heads=(1, 1))
    # Every block of keys brings a larger score for one query, and a smaller one for the other.
    q[..., 0] = torch.tensor([256, -256])
    k[..., 0] = torch.arange(100, 250)
    assert_close(ops.attention(q, k, v), v[:, :, [-1, 0]])


@pytest.mark.kernel
def test_nan_and_infinite_scores(backend):
    q, k, v = inputs(backend, 4, 40, 1, 3)
    q.abs_()
    k[:, 0, :35] = k[:, 1] = -torch.inf  # more than a block of keys, and all of them
    q[:, :, 1] = torch.nan
    assert_close(ops.attention(q, k, v), built_in(q, k, v), equal_nan=True)


def test_the_second_output_is_the_logsumexp(device):
    def reference(q, k, v):
        return (q @ k.mT / 2).logsumexp(-1) + 0 * v.sum()

    tensors = leaves(inputs(device, 3, 5, 4, 2, dtype=torch.float64))
    results = op(*tensors)[1], reference(*tensors)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(t.sin().sum(), tensors) for t in results))


def test_no_tensor_is_as_large_as_the_scores(device):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
            return result

    def look(kernel, grid, arguments, run):
        names.append(kernel.__name__)
        sizes.extend(t.numel() for t in arguments.values() if torch.is_tensor(t))

    sizes, names = [], []
    q, k, v = leaves(inputs(device, 1000, 1000, 8, 8))
    with launches.intercepted(look), Sizes():
        ops.attention(q, k, v, True).sum().backward()
    assert names == KERNELS
    assert max(sizes) == q.numel()


def test_a_checkpoint_frees_the_inputs(device):
    def block(*tensors):
        tensors = [t.clone() for t in tensors]
        references.extend(weakref.ref(t) for t in tensors)
        return ops.attention(*tensors)

    def function(*tensors):
        result = checkpoint(block, *tensors, use_reentrant=False)
        assert all(reference() is None for reference in references)
        return result

    references = []
    assert_matches(function, inputs(device, 3, 5, 4, 2))


FIRST_ORDER = ["grad", "jacrev", "per_sample_gradients", "backward_through_vmap"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_right_or_raises(device, name):
    tensors, transform = inputs(device, 2, 3, 2, 1, dtype=torch.float64), TRANSFORMS[name]
    if name in FIRST_ORDER:
        assert_close(transform(ops.attention, tensors), transform(built_in, tensors))
    else:
        with pytest.raises(NotImplementedError, match="attention.*(forward-mode|second deriv)"):
            transform(ops.attention, tensors)


def test_vmap_is_one_launch(device):
    q, k, v = inputs(device, 3, 5, 4, 2, heads=(2, 1))
    arguments = torch.stack([q, -q, 2 * q], 2), k, torch.stack([v, v + 1, -v], 4)
    with launches.recorded() as seen:
        result = torch.vmap(partial(ops.attention, causal=True), (2, None, 4))(*arguments)
    assert_close(result, torch.vmap(partial(built_in, causal=True), (2, None, 4))(*arguments))
    assert len(seen) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_casts_as_for_the_built_in(device, dtype):
    q, k, v = inputs(device, 3, 5, 4, 2)
    for tensors in [(q, k.to(dtype), v), (q.double(), k.double(), v.double())]:
        with torch.autocast(device, dtype=dtype):
            result, expected = ops.attention(*tensors), F.scaled_dot_product_attention(*tensors)
        assert result.dtype == expected.dtype
        assert_near(result, built_in(*(t.to(result.dtype).double() for t in tensors)))


@pytest.mark.parametrize(
    ("argument", "change", "complaint"),
    [
        (0, lambda t: t[0], "q to have the dimensions (batch, heads, length, width), but got"),
        (0, lambda t: t.long(), "q to have dtype float32, float64, float16 or bfloat16, but got"),
        (1, lambda t: t.half(), "k to have dtype torch.float32, but got torch.float16"),
        (1, lambda t: t[:, :1], "k to have shape [1, 2, 5, 4], but got [1, 1, 5, 4]"),
        (1, lambda t: t[..., :3], "k to have shape [1, 2, 5, 4], but got [1, 2, 5, 3]"),
        (2, lambda t: t[:, :, :4], "v to have shape [1, 2, 5, 2], but got [1, 2, 4, 2]"),
        (2, lambda t: t.repeat(1, 1, 1, 65), "v to have a width of at most 128, but got 130"),
    ],
)
def test_kernel_and_fake_give_one_error(device, argument, change, complaint):
    message = re.escape(f"extension_triton::attention: expected {complaint}")
    tensors = inputs(device, 3, 5, 4, 2)
    tensors[argument] = change(tensors[argument])
    with pytest.raises(RuntimeError, match=message):
        ops.attention(*tensors)
    with FakeTensorMode() as mode, pytest.raises(RuntimeError, match=message):
        ops.attention(*map(mode.from_tensor, tensors))


def test_other_arguments_are_refused(device):
    q, k, v = inputs(device, 3, 5, 4, 2)
    with pytest.raises(NotImplementedError, match="attention: .*dense.*sparse_coo"):
        ops.attention(q, k.to_sparse(), v)
    # This is where F.scaled_dot_product_attention takes a mask.
    for mistake in (torch.ones(3, 5, dtype=torch.bool), torch.zeros(1, 1), 0.1, None):
        with pytest.raises(TypeError, match="attention: expected causal to have type bool"):
            ops.attention(q, k, v, mistake)
    out, logsumexp = op(q, k, v)
    with pytest.raises(RuntimeError, match=r"mean to have shape \[1, 2, 3\], but got \[2, 3\]"):
        backward_op(out, q, k, v, logsumexp, logsumexp[0], False)


def test_the_last_head_beyond_2_31_elements(emulator):
    heads = 2**31 // (5 * 128) + 2
    q, k, v, grad = (torch.empty(1, heads, 5, 128, dtype=torch.float16) for _ in range(4))
    exact = leaves([t[:, -1:].normal_() for t in (q, k, v)], torch.float64)
    expected = built_in(*exact)
    wanted = torch.autograd.grad(expected, exact, grad[:, -1:].normal_().double())
    with emulator.far_end():
        out, logsumexp = op(q, k, v)
        mean = torch.empty_like(logsumexp)
        mean[:, -1] = (grad[:, -1].float() * out[:, -1]).sum(-1)
        grads = backward_op(grad, q, k, v, logsumexp, mean, False)
    for ours, right in zip([out, *grads], [expected, *wanted], strict=True):
        assert_near(ours[:, -1:], right)


@pytest.mark.slow
def test_inductor_makes_one_graph_for_all_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(partial(ops.attention, causal=True), fullgraph=True, dynamic=True)
    assert_matches(compiled, inputs(device, 5, 7, 9, 11, heads=(2, 3)), causal=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in [(2, 2, 2, 2), (33, 4, 16, 3)]:
            assert_matches(compiled, inputs(device, *sizes, heads=(3, 2)), causal=True)
    wider = [LAYOUTS["transposed"](t) for t in inputs(device, 5, 7, 24, 100)]
    assert_matches(compiled, wider, causal=True)


@pytest.mark.slow
def test_export_saved_and_loaded(device):
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    dynamic = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}
    tensors = tuple(inputs(device, 3, 5, 4, 6, heads=(2, 1)))
    program = torch.export.export(Module(ops.attention), tensors, dynamic_shapes=(dynamic,))
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file)
    assert op in [node.target for node in loaded.graph.nodes]
    assert_matches(loaded.module(), inputs(device, 35, 2, 4, 6, heads=(3, 1)))


NOT_T4 = [target for target in TARGETS if target != "sm_75"]


def build(compiler, target, dtype, *sizes, causal=True):
    builds = compiler.build(op, [(shape, dtype) for shape in shapes(*sizes)], (causal,), target)
    assert [build.kernel for build in builds] == KERNELS
    return builds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"),
    sampled(
        [
            *((t, dtype) for t in ("sm_80", "sm_86") for dtype in (torch.float32, torch.float64)),
            *((t, torch.bfloat16) for t in NOT_T4),
        ],
        ("sm_80", torch.float64),
        ("sm_86", torch.float32),
        ("sm_86", torch.bfloat16),
        name=tuple,
    ),
    ids=str,
)
def test_the_widest_heads_fit_in_shared_memory(compiler, target, dtype):
    # `build` has checked the target's own limit.
    for kernel in build(compiler, target, dtype, 1024, 1024, 128, 128):
        assert kernel.written == kernel.not_const, "mark each input tl.const"
        if target == "sm_80":  # sm_89 gets the same tiles, and has less
            assert kernel.shared <= 99 * 1024, kernel.kernel
        if target.startswith("sm_"):
            assert vectorised("ld", kernel.assembly), kernel.kernel
            assert not re.search(r"\b(atom|red)\.|tf32", kernel.assembly), kernel.kernel
            assert dtype != torch.bfloat16 or "mma" in kernel.assembly, "no tensor cores"
            assert dtype != torch.float64 or not re.search(r"approx\S*\.f32", kernel.assembly)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", sampled([torch.float16, torch.float32, torch.float64], "torch.float32"), ids=str
)
def test_the_widest_heads_fit_a_t4(compiler, dtype):
    if dtype == torch.float64 and triton.__version__.startswith(("3.6", "3.7")):
        with pytest.raises(NotImplementedError, match="on a T4"):
            build(compiler, "sm_75", dtype, 1024, 1024, 128, 128)
    else:
        assert max(k.shared for k in build(compiler, "sm_75", dtype, 64, 64, 128, 128)) <= 2**16


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_the_tiles_of_a_t4_are_right(backend, monkeypatch, dtype):
    monkeypatch.setattr(sys.modules[ops.attention.__module__], "compute_capability", lambda t: 75)
    width = 64 if triton.__version__.startswith(("3.6", "3.7")) else 70
    tensors = inputs(backend, 19, 21, width, 5, dtype=dtype, heads=(1, 1))
    assert_matches(partial(ops.attention, causal=True), tensors, causal=True)


# Triton makes a constant of an argument that is 1, and an int64 of one that is large.
@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2**31 + 1, 2**31 + 1, 3, 3)], ids=str)
def test_extreme_sizes_compile(compiler, sizes):
    assert all(b.binary for b in build(compiler, "sm_90", torch.float16, *sizes, causal=False))


@pytest.mark.parametrize(("precision", "allowed"), [("highest", False), ("high", True)])
def test_tf32_follows_the_setting_for_matmul(device, request, precision, allowed):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    torch.set_float32_matmul_precision(precision)
    with launches.recorded() as seen:
        for dtype in (torch.float32, torch.float64):
            ops.attention(*leaves(inputs(device, 1, 1, 1, 1, dtype=dtype))).sum().backward()
    assert [arguments["TF32"] for _, arguments in seen] == [allowed] * 3 + [False] * 3


def test_cuda_graph(gpu):
    tensors = inputs(gpu, 100, 200, 64, 64, dtype=torch.bfloat16)
    graphed = torch.cuda.make_graphed_callables(ops.attention, tuple(leaves(tensors)))
    assert_matches(graphed, [t.normal_() for t in tensors])

import pytest
import torch
from support import DTYPES, audit, each_device
from torch.testing import assert_close

from extension_triton import ops

op = torch.ops.extension_triton.attention.default
backward_op = torch.ops.extension_triton.attention_backward.default
device = each_device(op)


def wide(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def scores(q, k, causal):
    all_pairs = wide(q) @ wide(k).mT / max(q.shape[-1], 1) ** 0.5
    later = torch.ones_like(all_pairs, dtype=torch.bool).triu(1)
    return all_pairs.masked_fill(later, -torch.inf) if causal else all_pairs


def reference(q, k, v, causal=False):
    s = scores(q, k, causal)
    # A mask may hide every key from a query. It gets zeros then, where softmax would give NaN.
    blind = s.isneginf().all(-1)
    s = s.masked_fill(blind[..., None], 0)
    out = s.softmax(-1).masked_fill(blind[..., None], 0) @ wide(v)
    return out.to(q.dtype), s.logsumexp(-1).masked_fill(blind, -torch.inf)


def backward_reference(grad, q, k, v, logsumexp, mean, causal):
    shift = logsumexp.masked_fill(logsumexp.isneginf(), 0)
    weights = (scores(q, k, causal) - shift[..., None]).exp()
    scaled = weights * (wide(grad) @ wide(v).mT - mean[..., None]) / max(q.shape[-1], 1) ** 0.5
    grads = scaled @ wide(k), scaled.mT @ wide(q), weights.mT @ wide(grad)
    return tuple(t.to(q.dtype) for t in grads)


def sample(queries=5, keys=7, width=3, v_width=4):
    shapes = (queries, width), (keys, width), (keys, v_width)
    return *(torch.randn(1, 1, *shape) for shape in shapes), True


def backward_sample(queries=5, keys=7, width=3, v_width=4):
    q, k, v, causal = sample(queries, keys, width, v_width)
    out, logsumexp = reference(q, k, v, causal)
    grad = torch.randn_like(out)
    return grad, q, k, v, logsumexp, (grad * out).sum(-1), causal


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_results_and_gradients(device, dtype, causal):
    shapes = (1, 2, 150, 20), (1, 2, 139, 20), (1, 2, 139, 7)  # several tiles each way
    inputs = [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]
    results = op(*inputs, causal)
    expected = reference(*(t.double() for t in inputs), causal)
    grads = [torch.randn_like(t) for t in results]
    results += torch.autograd.grad(results, inputs, grads)
    expected += torch.autograd.grad(expected, inputs, [t.double() for t in grads])
    for ours, exact in zip(results, expected, strict=True):
        # The weights are rounded before they multiply, so the error follows the largest element.
        steps = 2 if ours.element_size() == 2 else 32
        atol = steps * torch.finfo(ours.dtype).eps * exact.nan_to_num(neginf=0).abs().max().item()
        assert_close(ours.double(), exact.double(), rtol=0, atol=atol)


def test_a_head_that_is_too_wide_is_refused(device):
    q = torch.ones(1, 1, 1, 129, device=device)
    with pytest.raises(RuntimeError, match="expected q to have a width of at most 128, but got"):
        ops.attention(q, q, q)


test_audit = audit(op, [sample], reference)
# The audit above has already run the backward in other sizes, layouts and dtypes.
CHECKS = ["reference", "fake", "dynamic_shapes", "opcheck"]
test_audit_of_the_backward = audit(
    backward_op, [backward_sample], backward_reference, purpose="inference", only=CHECKS
)

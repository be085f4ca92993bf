from itertools import pairwise

import pytest
import torch
from helpers import all_dtypes, assert_rounded
from indexed import Indexed
from torch.testing import assert_close

from extension_cpp import ops

backward_op = torch.ops.extension_cpp.segment_softmax_backward.default


def reference(x, offsets):
    # Under torch.func, even a tensor of integers may have no data to read.
    with torch._C._DisableFuncTorch():
        bounds = offsets.tolist()
    return torch.cat([x[start:end].softmax(0) for start, end in pairwise(bounds)])


class TestSegmentSoftmax(Indexed):
    op = torch.ops.extension_cpp.segment_softmax.default

    def function(self, x, offsets):
        return ops.segment_softmax(x, offsets)

    def reference(self, x, offsets):
        return reference(x, offsets)

    def indices(self, rows):
        cuts = torch.randint(rows + 1, (rows // 3 + 1,)).sort().values
        return torch.tensor([0, *cuts.tolist(), rows])

    @pytest.mark.kernel
    @all_dtypes
    def test_sizes(self, backend, dtype):
        # The backward starts from the rounded result, as the built-in's does. So each kernel is
        # compared with float64 on the inputs that it was given.
        for shape in self.sizes:
            x, grad = torch.randn(2, *shape, dtype=dtype, device=backend)
            offsets = self.indices(len(x)).to(backend)
            y = ops.segment_softmax(x.requires_grad_(), offsets)
            assert_rounded(y, reference(x.double(), offsets), dtype)
            pieces = (
                torch._softmax_backward_data(grad[a:b].double(), y[a:b].double(), 0, torch.float64)
                for a, b in pairwise(offsets.tolist())
            )
            assert_rounded(torch.autograd.grad(y, x, grad)[0], torch.cat(list(pieces)), dtype)


@pytest.mark.kernel
def test_a_very_long_segment_among_short_ones(backend):
    x = torch.randn(300_000, device=backend)
    offsets = torch.tensor([0, 0, 1, 3, len(x) - 2, len(x), len(x)], device=backend)
    # The values are tiny, so an absolute tolerance would let anything through.
    expected = reference(x.double(), offsets).float()
    assert_close(ops.segment_softmax(x, offsets), expected, rtol=2e-6, atol=0)


@pytest.mark.kernel
@all_dtypes
def test_values_that_are_not_finite(backend, dtype):
    inf, top = torch.inf, torch.finfo(dtype).max
    segments = [[top, -top, top], [-inf, 1], [-inf, -inf], [inf, 0], [0, torch.nan, 1], [-top], [3]]
    x = torch.tensor([v for segment in segments for v in segment], dtype=dtype, device=backend)
    offsets = torch.tensor([0, *map(len, segments)], device=backend).cumsum(0)
    assert_rounded(ops.segment_softmax(x, offsets), reference(x.double(), offsets), dtype)


def test_no_segment(device):
    result = ops.segment_softmax(torch.empty(0, 3, device=device), torch.tensor([0], device=device))
    assert result.shape == (0, 3)


BAD_OFFSETS = [[1, 4], [-1, 4], [0, 3], [0, 5], [0, 3, 2, 4], [0, 9, 4], [0, -2, 4], [0, 2**40, 4]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_bad_offsets(emulated, offsets):
    x, offsets = torch.ones(4, 2), torch.tensor(offsets)
    for call in (ops.segment_softmax, lambda x, offsets: backward_op(x, x, offsets)):
        with pytest.raises(
            RuntimeError, match=r"segment_softmax\w*: .* from 0 to 4 and never fall"
        ):
            call(x, offsets)
        with emulated(), pytest.raises(RuntimeError, match="segment_softmax: bad offsets"):
            call(x, offsets)


def test_it_saves_its_output_and_not_its_input(device):
    x = torch.randn(4, device=device, requires_grad=True) + 0
    y = ops.segment_softmax(x, torch.tensor([0, 4], device=device))
    x.mul_(2)
    y.sum().backward(retain_graph=True)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

"""For each page, the samples and references with which its finished operators are audited.

A function here is named after its page, and gets the page's variables. An operator must be right or
refuse, so no case leaves out a check without saying why.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn


class Case:
    def __init__(self, name: str, op: Any, samples: Any, reference: Any, **options: Any) -> None:
        self.name, self.op, self.samples, self.reference = name, op, samples, reference
        self.options = options


Cases = Iterator[Case]
CASES: dict[str, Callable[[Any], Cases]] = {}


def for_page(function: Callable[[Any], Cases]) -> Callable[[Any], Cases]:
    CASES[function.__name__] = function
    return function


@for_page
def do_you_need_one(page: Any) -> Cases:
    # PyTorch has no Dawson function. Finite differences check the gradient.
    yield Case("dawson", page.dawson, [(randn(4, 3),)], None)


@for_page
def first_operator(page: Any) -> Cases:
    samples = [(randn(6, 7), [3, 5], 0.5), (randn(6, 7), [3, 3])]
    yield Case("median_filter", page.median_filter, samples, page.reference)


@for_page
def fake_kernels(page: Any) -> Cases:
    def reference(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.abs().amax(1).clamp(min=1e-12) / 127
        return (x / scales[:, None]).round().to(torch.int8), scales

    yield Case("quantize_rows", page.quantize_rows, [(randn(4, 7),)], reference)


@for_page
def data_dependent_shapes(page: Any) -> Cases:
    def sample(count: int = 12) -> tuple[Any, ...] | None:
        corners = 4 * torch.rand(count, 2)
        boxes = torch.cat([corners, corners + 1 + torch.rand(count, 2)], 1)
        return (boxes, torch.rand(count), 0.3) if count < 300 else None  # both compare all pairs

    op = page.non_max_suppression
    yield Case("non_max_suppression", op, sample, page.reference)
    with_nan = torch.tensor([[0, 0, torch.nan, 1], [5, 5, 6, 6]]), torch.tensor([0.9, 0.8]), 0.3
    yield Case("non_max_suppression", op, [with_nan], page.reference, only=["reference"])


@for_page
def autograd(page: Any) -> Cases:
    def reference(a: Tensor, b: Tensor, eps: float) -> Tensor:
        return page.reference(a.double(), b.double(), eps).to(a.dtype)

    too_large_to_square = (500 * randn(4, 3)).half(), randn(4, 3).half(), 0.1
    samples = [(randn(4, 3), randn(4, 3), 0.1), too_large_to_square]
    yield Case("smooth_length", page.smooth_length, samples, reference)


@for_page
def arguments(page: Any) -> Cases:
    def reference(
        logits: Tensor, target: Tensor, bias: Tensor | None = None, *, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = (wide if bias is None else wide + bias) / temperature
        results = F.cross_entropy(scores, target, reduction="none"), scores.logsumexp(1)
        return results[0].to(logits.dtype), results[1].to(logits.dtype)

    sample = randn(4, 7), torch.tensor([6, 0, 2, 2]), randn(7), {"temperature": 2.0}
    vocabulary = randn(1, 32_000).half(), torch.tensor([5])
    yield Case("token_loss", page.token_loss, [sample, vocabulary], reference)


@for_page
def mutation(page: Any) -> Cases:
    def reference(cache: Tensor, index: Tensor, rows: Tensor) -> None:
        cache.index_copy_(0, index, rows)

    sample = randn(7, 3), torch.tensor([6, 0, 2, 4]), randn(4, 3)
    yield Case("write_cache", page.write_cache, [sample], reference)


@for_page
def vmap(page: Any) -> Cases:
    def reference(table: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        return table[index], table[index].sum(-1)

    sample = randn(7, 3), torch.tensor([[6, 0, 2, 2], [1, 5, 0, 3]])
    yield Case("lookup", page.lookup, [sample], reference, require=["vmap"])


@for_page
def forward_mode(page: Any) -> Cases:
    sample, promised = (randn(4, 7), torch.tensor([6, 0, 2, 2])), ["forward_ad", "func_grad"]
    op = page.pick_and_log_sum
    yield Case("pick_and_log_sum", op, [sample], page.plain_pair, require=promised)


@for_page
def autocast(page: Any) -> Cases:
    def reference(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1)

    yield Case("row_norm", page.row_norm, [(randn(4, 7),)], reference)


@for_page
def randomness_and_effects(page: Any) -> Cases:
    def window(length: int) -> Tensor:
        return torch.hann_window(length, periodic=False)

    yield Case("add_noise", page.add_noise_operator, [(randn(4, 3), torch.tensor(7))], None)
    yield Case("hann", page.hann, [(9,), (1,)], window, require=["compile"])


@for_page
def kv_cache(page: Any) -> Cases:
    def sample(rows: int = 5, width: int = 3) -> tuple[Tensor, Tensor]:
        return randn(rows, width), torch.tensor(rows // 2 + 1)

    yield Case("mean_so_far", page.mean_so_far, sample, lambda keys, n: keys[:n].mean(0))


@for_page
def first_triton_operator(page: Any) -> Cases:
    sample = randn(5, 3), randn(5, 3), 0.5
    for page.KERNEL_ON_CPU in (True, False):
        yield Case("muladd", page.my_muladd, [sample], page.reference, emulate=page.KERNEL_ON_CPU)


@for_page
def triton_rms_norm(page: Any) -> Cases:
    def sample(rows: int = 5, n: int = 3) -> tuple[Any, ...] | None:
        x, weight = randn(rows, n, device=page.device), randn(n, device=page.device)
        return (x, weight, 1e-6) if rows < 300 else None  # a program takes milliseconds on a CPU

    def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    yield Case("rms_norm", page.my_rms_norm, sample, reference)


@for_page
def foreign_kernels(page: Any) -> Cases:
    def reference(x: Tensor) -> Tensor:
        ages = torch.arange(len(x))[:, None] - torch.arange(len(x))
        return torch.where(ages >= 0, 0.1 * 0.9 ** ages.abs().to(x.dtype) * x, 0).sum(1)

    def sample(length: int = 7) -> tuple[Tensor] | None:
        return (randn(length),) if length < 300 else None  # the reference is quadratic

    def discounted(rewards: Tensor, factor: float) -> Tensor:
        sums = [rewards.new_zeros(len(rewards), dtype=torch.float64)]
        for column in rewards.flip(1).unbind(1):
            sums.append(column + factor * sums[-1])
        return torch.stack(sums, 1)[:, 1:].flip(1).to(rewards.dtype)

    def rewards(rows: int = 4, steps: int = 7) -> tuple[Any, ...] | None:
        return (randn(rows, steps), 0.9) if steps < 300 else None  # the reference loops in Python

    yield Case("discounted_sum", page.discounted_sum, rewards, discounted)
    yield Case("smooth", page.smooth, sample, reference)


@for_page
def matmul(page: Any) -> Cases:
    sample = randn(5, 7, device=page.device), randn(7, 3, device=page.device)
    yield Case("matmul", page.matmul, [sample], torch.matmul)


@for_page
def tensor_cores(page: Any) -> Cases:
    def sample(rows: int = 5, pairs: int = 7, outputs: int = 3) -> tuple[Tensor, ...]:
        packed = torch.randint(256, (outputs, pairs), dtype=torch.uint8)
        tensors = randn(rows, 2 * pairs).half(), packed, torch.rand(outputs) + 0.5
        return tuple(tensor.to(page.device) for tensor in tensors)

    yield Case("int4_linear", page.int4_linear, sample, page.reference)


@for_page
def operators_with_state(page: Any) -> Cases:
    dense = randn(5, 5, dtype=torch.float64).triu() + 4 * torch.eye(5)

    def reference(b: Tensor) -> Tensor:
        return torch.linalg.solve(dense, b.double()).to(b.dtype)

    for form in ("csc", "csr", "coo"):
        solver = page.Solver(page.scipy.sparse.coo_array(dense.numpy()).asformat(form))
        only = None if form == "csc" else ["reference"]  # the others then have the same buffers
        yield Case("Solver", solver.forward, [(randn(5, 3),)], reference, only=only)


@for_page
def into_a_model(page: Any) -> Cases:
    def index_add(x: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return x.index_add(0, index, src)

    def overridden(x: Tensor, index: Tensor, src: Tensor) -> Tensor:
        with page.our_index_add():
            return index_add(x, index, src)

    sample = randn(7, 3), torch.tensor([6, 0, 2, 2]), randn(4, 3)
    # The page shows that compiled code never reaches an override.
    yield Case("our_index_add", overridden, [sample], index_add, eager_only=True)

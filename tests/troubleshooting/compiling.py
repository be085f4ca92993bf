"""Fake kernels, shapes and what the compiler assumes."""

import pytest
import torch
from torch import Tensor

from .entries import Calling, compiled, defined, error, like, operator, square, symptom, text_of


def uses_len(x):
    return x.new_empty(len(x))


@error("There was no fake impl registered for")
def no_fake():
    compiled(operator(fake=None))(torch.ones(3))


@error("Operator does not support running with fake tensors")
def defined_with_no_fake_is_compiled():
    op, x = defined("(Tensor x) -> Tensor", square), torch.ones(3)
    assert torch.compile(lambda x: op(x) + 1, backend="eager")(x).tolist() == [2, 2, 2]
    compiled(op)(x)


@error("UnsupportedOperatorException")
def defined_with_no_fake_is_exported():
    torch.export.export(Calling(defined("(Tensor x) -> Tensor", square)), (torch.ones(3),))


@error("attempted to run this operator with Meta tensors")
def defined_with_no_fake_gets_meta_tensors():
    op, x = defined("(Tensor x) -> Tensor", square), torch.ones(3, device="meta")
    with pytest.raises(NotImplementedError) as caught:
        op(x)
    torch.library.register_fake(op, like)
    assert op(x).shape == x.shape
    return text_of(caught.value)


@error("Cannot access data pointer of Tensor")
def raw_kernel_is_traced():
    def launch(x):
        x.data_ptr()
        return x * x

    torch.export.export(Calling(launch), (torch.ones(3),))


@error("found mismatched tensor metadata")
def wrong_dtype():
    torch.library.opcheck(operator(fake=lambda x: like(x).double()), (torch.ones(3),))


@error("expected size ..., stride ... at dim=")
def wrong_strides():
    op = operator(fake=lambda x: torch.empty_like(x))
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # skips a slow probe of the CPU
        compiled(op, backend="inductor")(torch.ones(3, 4).T)


@error("Could not guard on data-dependent expression")
def branch_on_a_size():
    def positives(x: Tensor) -> Tensor:
        return x[x > 0]

    op = operator(positives, fake=lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    compiled(lambda x: x + 1 if op(x).shape[0] == 0 else x - 1)(torch.ones(3))


@error("Constraints violated ... specialized it to be a constant")
def specialised_export():
    shapes = [{0: torch.export.Dim("n")}]
    torch.export.export(Calling(operator(fake=uses_len)), (torch.ones(3),), dynamic_shapes=shapes)


@error("Guard failed: ...size()")
def static_export():
    torch.export.export(Calling(operator()), (torch.ones(3),)).module()(torch.ones(4))


@symptom("torch.compile recompiles for every shape")
def specialised_compile():
    def count_graphs(op):
        graphs = []
        function = compiled(op, lambda graph, inputs: graphs.append(graph) or graph, dynamic=True)
        for size in (2, 3, 4):
            function(torch.ones(size))
        return len(graphs)

    assert (count_graphs(operator(fake=uses_len)), count_graphs(operator())) == (3, 1)


@symptom("Two calls of a random operator give the same numbers")
def merged_calls():
    def noise(x: Tensor) -> Tensor:
        return x + torch.rand_like(x)

    def seeded_noise(x: Tensor, seed: Tensor) -> Tensor:
        return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(seed.item()))

    def two_draws(draw):
        x = torch.ones(8, requires_grad=True)
        return compiled(lambda x: torch.stack([draw(x), draw(x)]))(x)

    plain = operator(noise, backward=lambda grad, x: grad)
    seeded = operator(seeded_noise, backward=lambda grad, x, seed: (grad, None))
    assert torch.equal(*two_draws(plain))
    assert not torch.equal(*two_draws(lambda x: seeded(x, torch.randint(2**31, ()))))

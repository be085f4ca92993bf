"""mynormal and its out= overload against torch.normal."""

import pytest
import torch
from extension_aten.ops import mynormal
from torch import func
from torch.testing import assert_close


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


@pytest.mark.kernel
@pytest.mark.parametrize("size", [(), (0, 3), (5,), (7, 33)], ids=str)
def test_follows_manual_seed(dtype, size):
    expected = seeded(torch.normal, 2.0, 3.0, size, dtype=dtype)
    assert_close(seeded(mynormal, 2.0, 3.0, size, dtype=dtype), expected, rtol=0, atol=0)
    out = torch.empty(0, dtype=dtype)
    assert_close(seeded(mynormal, 2.0, 3.0, size, out=out), expected, rtol=0, atol=0)


@pytest.mark.kernel
def test_a_generator_leaves_the_global_one_alone():
    state = torch.get_rng_state()
    expected = torch.normal(0, 1, (9,), generator=torch.Generator().manual_seed(7))
    for extra in ({}, {"out": torch.empty(9)}):
        generator = torch.Generator().manual_seed(7)
        assert torch.equal(mynormal(0, 1, (9,), generator=generator, **extra), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_follows_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert mynormal(0, 1, (2,)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.kernel
def test_zero_std_gives_the_mean():
    assert torch.equal(mynormal(1.5, 0, (40,)), torch.full((40,), 1.5))


def test_meta_allocates_nothing_and_draws_nothing():
    size, generator = (2**30, 2**30), torch.Generator()
    states = torch.get_rng_state(), generator.get_state()
    for result in (
        mynormal(0, 1, size, device="meta"),
        mynormal(0, 1, size, device="meta", generator=generator),
        mynormal(0, 1, size, out=torch.empty(0, device="meta"), generator=generator),
    ):
        assert result.is_meta and result.shape == size
    assert_close((torch.get_rng_state(), generator.get_state()), states)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "std, size, dtype, message",
    [
        (-1.0, (2,), torch.float32, "expected std >= 0, but got -1"),
        (torch.nan, (2,), torch.float32, "expected std >= 0, but got nan"),
        (1.0, (2, -3), torch.float32, r"expected no negative size, but got \[2, -3\]"),
        (1.0, (2,), torch.int64, "expected dtype float32.*but got Long"),
        (1.0, (2,), torch.complex64, "expected dtype float32.*but got ComplexFloat"),
    ],
)
def test_bad_arguments(device, std, size, dtype, message):
    with pytest.raises(RuntimeError, match=f"mynormal: {message}"):
        mynormal(0, std, size, dtype=dtype, device=device)
    out = torch.ones(5, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=f"mynormal: {message}"):
        mynormal(0, std, size, out=out)
    assert out._version == 0
    assert_close(out, torch.ones(5, dtype=dtype, device=device))


def test_a_backend_without_a_kernel_is_refused():
    with pytest.raises(NotImplementedError, match="mynormal.*'XLA' backend"):
        mynormal(0, 1, (2,), device="xla")


@pytest.mark.kernel
@pytest.mark.parametrize("before", [(0,), (2,), (3, 4), (50,)], ids=str)
def test_out_is_resized_and_returned(before):
    out = torch.empty(before)
    assert mynormal(0, 1, (3, 4), out=out) is out
    assert out.shape == (3, 4)


def test_out_must_be_a_tensor():
    with pytest.raises(RuntimeError, match="mynormal: expected a tensor for out, but got None"):
        mynormal(0, 1, (3,), out=None)


@pytest.mark.kernel
def test_out_keeps_its_layout_and_its_neighbours():
    ours, builtin = torch.zeros(2, 9, 8)
    seeded(mynormal, 0, 1, (4, 9), out=ours[:, ::2].T)
    seeded(torch.normal, 0, 1, (4, 9), out=builtin[:, ::2].T)
    assert torch.equal(ours, builtin)


@pytest.mark.parametrize("function", [mynormal, torch.normal], ids=["ours", "built-in"])
def test_out_is_as_safe_as_the_builtin(function):
    weight, out = torch.ones(3, requires_grad=True), torch.ones(3)
    total = (weight * out).sum()
    function(0, 1, (3,), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        function(0, 1, (3,), out=weight)
    with torch.no_grad():
        assert function(0, 1, (3,), out=weight) is weight
    with pytest.raises(RuntimeError, match="single memory location"):
        function(0, 1, (3,), out=torch.ones(1).expand(3))
    with torch.inference_mode():
        frozen = function(0, 1, (3,), out=torch.ones(3))
    with pytest.raises(RuntimeError, match="inference tensor"):
        function(0, 1, (3,), out=frozen)


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_vmap_follows_randomness(outer, inner):
    def run(normal):
        rows = func.vmap(lambda x: x + normal(0.0, 1.0, (4,)), randomness=inner)
        return seeded(func.vmap(rows, randomness=outer), torch.zeros(2, 3))

    assert_close(run(mynormal), run(torch.normal))


def test_vmap_refuses_what_the_builtin_refuses():
    x = torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="mynormal is random: pass randomness="):
        func.vmap(lambda row: row + mynormal(0, 1, (3,)))(x)
    with pytest.raises(RuntimeError, match="mynormal: out= does not work inside vmap"):
        func.vmap(lambda row: mynormal(0, 1, (3,), out=row), randomness="different")(x)


@pytest.mark.slow
def test_two_calls_differ_in_compiled_training(compile_counting):
    def noise(x):
        return x * mynormal(0.0, 1.0, x.shape), x * mynormal(0.0, 1.0, x.shape)

    compiled, counter = compile_counting(noise, backend="inductor")
    for size in (8, 2, 33):
        x = torch.ones(size, requires_grad=True)
        first, second = seeded(compiled, x)
        assert_close((first, second), seeded(noise, x))
        assert not torch.equal(first, second)
        assert not torch.equal(first, compiled(x)[0])
        (first + second).sum().backward()
        assert_close(x.grad, first + second)  # the backward did not draw again
    assert counter.frame_count == 1


@pytest.mark.slow
def test_out_on_a_view_under_compile(compile_counting):
    def fill_row(x):
        return mynormal(0.0, 1.0, x[1].shape, out=x[1]) + 1

    compiled, counter = compile_counting(fill_row)
    for size in (5, 9):
        x, expected = torch.zeros(3, size), torch.zeros(3, size)
        assert_close(seeded(compiled, x), seeded(fill_row, expected))
        assert_close(x, expected)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_export_keeps_the_size_symbolic():
    class Model(torch.nn.Module):
        def forward(self, x):
            resized = mynormal(0.0, 1.0, x.shape, out=x.new_empty(0))
            return x + mynormal(0.0, 1.0, x.shape) * resized

    n = torch.export.Dim("n")
    program = torch.export.export(Model(), (torch.zeros(4),), dynamic_shapes=[(n,)])
    x = torch.zeros(9)
    for stage in (program, program.run_decompositions()):
        assert_close(seeded(stage.module(), x), seeded(Model(), x))


@pytest.mark.slow
def test_on_the_bare_library(run_on_bare_library):
    run_on_bare_library("""
        class Model(torch.nn.Module):
            def forward(self, x):
                return x + ops.mynormal(0.0, 1.0, x.shape, device=x.device)

        x = torch.zeros(4, 3)
        assert Model()(x.to("meta")).shape == x.shape
        for model in (
            torch.vmap(Model(), randomness="different"),
            torch.compile(Model(), backend="aot_eager", fullgraph=True),
            torch.export.export(Model(), (x,)).module(),
        ):
            torch.manual_seed(0)
            result = model(x)
            torch.manual_seed(0)
            assert torch.equal(result, torch.randn(4, 3))
    """)


# What the compiler calls in place of mynormal before torch 2.14. See the end of mynormal.cpp.
mynormal_like = getattr(torch.ops.extension_aten, "_mynormal_like", None)
older_torch = pytest.mark.skipif(mynormal_like is None, reason="it exists only before torch 2.14")


@older_torch
@pytest.mark.kernel
@pytest.mark.parametrize("mean, std", [(0.0, 1.0), (2.0, 3.0)])
def test_mynormal_like(dtype, mean, std):
    like = torch.empty(7, 33, dtype=dtype)
    expected = seeded(torch.normal, mean, std, like.shape, dtype=dtype)
    assert_close(seeded(mynormal_like, like, mean, std, None), expected, rtol=0, atol=0)

"""With `register_out_rules`, compiled code writes where eager code does, or compiling raises."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from contract import Module

from extension_cpp import ops

pytestmark = pytest.mark.slow


def store(view, value):
    rows = value.expand(2, *view.shape[2:])
    ops.kv_cache_write(view, rows, torch.tensor([1, 3], device=view.device))


def add(view, value):
    ops.myadd_out(value.expand_as(view), value.expand_as(view), view)


def halves(write, layer, value):
    write(layer[:, 0], value)
    write(layer[:, 1], value + 1)


def some_pages(write, layer, value):
    write(layer[1:3], value)


def with_the_old_contents(write, layer, value):
    old = layer.clone()
    write(layer[:, 1], value)
    return layer - old


def after_a_built_in_write(write, layer, value):
    view = layer[:, 1]
    layer.mul_(2)
    write(view, value)


def through_an_alias(write, layer, value):
    old = layer.clone()
    write(layer[:, 1].detach()[2], value)
    return layer - old


@pytest.mark.parametrize(
    ("write", "step", "backend", "dynamic"),
    [
        (store, halves, "inductor", None),
        (store, some_pages, "inductor", True),
        (add, with_the_old_contents, "inductor", None),
        (store, through_an_alias, "inductor", None),
        (add, after_a_built_in_write, "inductor", None),
        (add, halves, "aot_eager", None),
        (store, some_pages, "aot_eager", True),
    ],
)
def test_a_view_of_an_input_that_starts_elsewhere_each_time(device, write, step, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, dynamic=dynamic, fullgraph=True)
    ours = torch.randn(3, 4, 2, 5, 6, device=device)
    expected = ours.clone()
    for layer in (2, 0, 1):
        value = torch.tensor(10.0 * layer, device=device)
        with torch.inference_mode():
            results = compiled(write, ours[layer], value), step(write, expected[layer], value)
        torch.testing.assert_close((results[0], ours), (results[1], expected), rtol=0, atol=0)


def both(write, keys, values, value):
    write(keys, value)
    write(values, value + 1)


@pytest.mark.parametrize(("write", "dynamic"), [(store, None), (add, True)])
def test_interleaved_inputs_are_refused_before_anything_is_written(device, write, dynamic):
    torch.compiler.reset()
    kv, value = torch.zeros(2, 3, 2, 4, 5, device=device), torch.ones((), device=device)
    with pytest.raises(RuntimeError, match="extension_cpp::.*make the views inside the function"):
        torch.compile(both, dynamic=dynamic)(write, kv[0, :, 0], kv[0, :, 1], value)
    assert not kv.any()


def test_inputs_that_lie_apart_in_one_tensor_are_not_refused(device):
    torch.compiler.reset()
    ours, expected = (torch.zeros(2, 2, 3, 4, 5, device=device) for _ in range(2))
    for step, kv in [(torch.compile(both, backend="aot_eager"), ours), (both, expected)]:
        for layer in range(2):
            step(store, kv[layer, 0], kv[layer, 1], torch.tensor(10.0 * layer, device=device))
    assert torch.equal(ours, expected)


def test_a_built_in_may_write_to_interleaved_inputs_beside_us(device):
    def step(queries, keys, cache):
        queries.mul_(2)
        add(cache, keys)

    torch.compiler.reset()
    pair, cache = torch.ones(3, 2, device=device), torch.zeros(3, device=device)
    torch.compile(step, backend="aot_eager")(*pair.unbind(1), cache)
    assert (pair.tolist(), cache.tolist()) == ([[2, 1]] * 3, [2] * 3)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_view_that_a_tensors_value_selects(device, backend):
    def step(layer, index, value):
        add(layer[index.item()], value)

    kv, rest = torch.zeros(2, 3, 4, device=device), (torch.tensor(2), torch.ones((), device=device))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="myadd_out: .*depends on a tensor's value"):
        torch.compile(step, backend=backend, fullgraph=True)(kv[1], *rest)
    torch.compiler.reset()
    for layer in kv:
        torch.compile(step, backend=backend, fullgraph=True)(layer, *rest)
    assert kv.sum(2).tolist() == [[0, 0, 8]] * 2


def test_a_decomposed_export_needs_nothing_from_the_process_that_made_it(device, tmp_path):
    kv, value = torch.zeros(2, 4, 2, 5, 6, device=device), torch.ones((), device=device)
    program = torch.export.export(Module(partial(halves, store)), (kv[1], value))
    torch.export.save(program.run_decompositions(), tmp_path / "program.pt2")
    code = f"""import torch, extension_cpp
kv = torch.zeros(2, 4, 2, 5, 6, device="{device}")
torch.export.load("program.pt2").module()(kv[0], torch.ones((), device="{device}"))
print(kv.sum((1, 3, 4)).tolist())"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output == "[[12.0, 24.0], [0.0, 0.0]]\n"

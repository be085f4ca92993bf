"""Loading the library, and rules that hold for every operator in it."""

import importlib

import pytest
import torch

import extension_aten
from extension_aten import _library, ops


def registered():
    """Names such as `extension_aten::name` and `extension_aten::name.overload`."""
    names = torch._C._dispatch_get_all_op_names()
    return [name for name in names if name.startswith("extension_aten::")]


def test_each_kernel_has_its_own_dispatch_key():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in registered():
        assert has_kernel(name, "CPU") and has_kernel(name, "Meta"), name
        assert not has_kernel(name, "CompositeImplicitAutograd"), f"{name} has a catch-all kernel"


def test_another_torch_release_gets_advice(monkeypatch):
    built = torch.__version__
    monkeypatch.setattr(torch, "__version__", "2.0.1")
    with pytest.raises(ImportError) as error:
        importlib.reload(ops)
    message = str(error.value)
    assert f"built with torch {built.partition('+')[0]}" in message
    assert "this is torch 2.0.1" in message
    assert "pip install --no-build-isolation" in message


def test_another_build_of_the_same_release_loads(monkeypatch):
    loaded = []
    monkeypatch.setattr(torch, "__version__", torch.__version__.partition("+")[0] + "+other")
    monkeypatch.setattr(torch.ops, "load_library", loaded.append)
    _library.load()
    assert loaded == [extension_aten.library_path()]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_missing_or_damaged_library_gets_advice(monkeypatch, tmp_path, damaged):
    path = tmp_path / "library.so"
    if damaged:
        path.write_text(f"built with torch {torch.__version__}\0")
    monkeypatch.setattr(_library, "library_path", lambda: path)
    cause = "could not load" if damaged else "is not built"
    with pytest.raises(ImportError, match=f"(?s){cause}.*pip install --no-build-isolation"):
        _library.load()

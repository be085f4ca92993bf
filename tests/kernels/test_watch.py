"""What the watcher reports, for runs that need a GPU to happen in earnest."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from opwright import events, overrides
from opwright.internals import Spy, remember_python_kernels
from opwright.kernels import states
from opwright.kernels.watch import Kernel, Run, Watcher


class OnASecondGpu(torch.Tensor):
    is_cuda, device = True, torch.device("cuda", 1)


@pytest.fixture(scope="module")
def op():
    """An operator whose "CUDA" kernel returns a tensor that claims to be on a GPU."""

    def refuse(x):
        raise NotImplementedError("no kernel")

    remember_python_kernels()
    with torch.library._scoped_library("watched", "DEF") as library:
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", lambda x: x.clone().as_subclass(OnASecondGpu), "CUDA")
        library.impl("copy", refuse, "CPU")
        library.impl("copy", torch.empty_like, "CompositeExplicitAutograd")
        Watcher().dispatcher("watched")
        yield torch.ops.watched.copy.default


@pytest.fixture
def runs():
    with events.collected(Run) as runs:
        yield runs


def test_a_run_on_a_gpu_names_the_gpu_of_its_tensors(op, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"GPU {device.index}")
    op.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CUDA), torch.ones(3))
    assert [(run.kernel, run.states) for run in runs] == [
        (Kernel("watched::copy", "CUDA"), {"ran on a GPU (GPU 1)"})
    ]


def test_a_refused_or_traced_call_is_no_run(op, runs):
    with pytest.raises(NotImplementedError, match="no kernel"):
        op(torch.ones(3))
    op(torch.ones(3, device="meta"))
    with FakeTensorMode():
        op(torch.ones(3))
    assert runs == []


def test_replacements_come_and_go_in_any_order_and_leave_the_kernel_for_a_trace_too(op):
    undo = [overrides.replace(op.name(), "CPU", lambda _, x, n=n: x * n) for n in (2, 3)]
    undo[0]()
    assert op(x := torch.ones(1)).item() == 3
    undo[1]()
    with Spy(None), pytest.raises(NotImplementedError, match="no kernel"):
        op(x)


def test_states_read_as_one_phrase():
    found = [states.compiled_for("sm_90"), states.EMULATED, states.compiled_for("sm_80")]
    assert states.describe([*found, states.on_gpu("T4")], "*") == (
        "*ran on a GPU* (T4); *ran on the CPU* (emulated); *compiled* for sm_80, sm_90"
    )
    assert states.describe([]) == "not run"

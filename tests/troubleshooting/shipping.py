"""Export, AOTInductor, DTensor and checkpointing."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding
from torch.testing import assert_close
from torch.utils import checkpoint

from .entries import Calling, defined, error, like, operator, square, symptom

QUICK_BUILD = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": False,
}


@contextlib.contextmanager
def imported():
    """An operator that exists only in this block, as if its package had been imported."""
    with torch.library._scoped_library("trouble_shipped", "DEF") as library:
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", square, "CPU")
        torch.library.register_fake("trouble_shipped::square", like, lib=library)
        yield torch.ops.trouble_shipped.square.default


@functools.cache
def package_bytes():
    with imported() as op, tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(Calling(lambda x: op(x + 1)), (torch.ones(3, 3),))
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=f"{folder}/model.pt2", inductor_configs=dict(QUICK_BUILD)
        )
        return Path(path).read_bytes()


def load_package(folder):
    (folder / "model.pt2").write_bytes(package_bytes())
    # A load that fails leaves its unpacked files in TMPDIR.
    with torch._inductor.config.patch(QUICK_BUILD), mock.patch.dict(os.environ, TMPDIR=str(folder)):
        return torch._inductor.aoti_load_package(str(folder / "model.pt2"))


@error("We ran into an error when deserializing the saved file")
def export_without_the_package(tmp_path):
    with imported() as op:
        program = torch.export.export(Calling(op), (torch.ones(3),))
        torch.export.save(program, tmp_path / "model.pt2")
        try:
            torch.export.load(tmp_path / "model.pt2")
        except RuntimeError:
            pytest.fail("the file does not load even with its operator")
    torch.export.load(tmp_path / "model.pt2")


@error("Could not find schema for")
def aoti_without_the_package(tmp_path):
    load_package(tmp_path)


@symptom("An AOTInductor package is wrong for a transposed input")
def aoti_trusts_strides(tmp_path):
    package_bytes()
    x = torch.randn(3, 3).T
    with imported():
        with mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="0"):
            model = load_package(tmp_path)
            assert not torch.allclose(model(x), square(x + 1))
            assert_close(model(x.contiguous()), square(x + 1))
        with mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="1"):
            model = load_package(tmp_path)
            assert_close(model(x.contiguous()), square(x + 1))
            with pytest.raises(RuntimeError):
                model(x)


@error("No ONNX function found for")
def onnx_without_a_translation():
    with imported() as op:
        program = torch.export.export(Calling(op).eval(), (torch.ones(3),))
        try:
            torch.onnx.export(program.run_decompositions({op: square}), verbose=False)
        except RuntimeError:
            pytest.fail("the export fails even with a decomposition")
        torch.onnx.export(program, verbose=False)


@contextlib.contextmanager
def first_of_two_ranks():
    """A mesh whose collectives do nothing. tutorials/ship/scaling_out.py runs two real ranks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()


@error("does not have a sharding strategy registered")
def no_sharding_rule():
    with first_of_two_ranks() as mesh:
        operator()(DTensor.from_local(torch.ones(3), mesh, [Shard(0)]))


@error("got mixed torch.Tensor and DTensor")
def plain_weight():
    op = defined("(Tensor x, Tensor weight) -> Tensor", torch.mul)
    torch.library.register_fake(op, like)
    register_sharding(op)(lambda x, weight: [([Shard(0)], [Shard(0), Replicate()])])
    with first_of_two_ranks() as mesh:
        op(DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)]), torch.ones(3))


@symptom("Each rank has a different gradient for a replicated weight")
def replicate_for_partial():
    from torch.distributed.tensor.debug import CommDebugMode

    def bias_gradient(placement):
        op = defined("(Tensor grad) -> Tensor", lambda grad: grad.sum(0))
        torch.library.register_fake(op, lambda grad: grad.new_empty(grad.shape[1:]))
        register_sharding(op)(lambda grad: [([placement], [Shard(0)])])
        with first_of_two_ranks() as mesh:
            result = op(DTensor.from_local(torch.ones(2, 1), mesh, [Shard(0)]))
            with CommDebugMode() as communication:
                return result.full_tensor().item(), communication.get_total_counts()

    assert bias_gradient(Replicate()) == (2, 0)  # two of the four rows, and no all-reduce
    assert bias_gradient(Partial())[1] == 1


@symptom("Selective checkpointing recomputes an operator that the policy saves")
def policy_never_matches():
    runs = []

    def kernel(x: Tensor) -> Tensor:
        runs.append(x)
        return x * x

    def count_runs(kept):
        def policy(ctx, candidate, *args, **kwargs):
            choices = checkpoint.CheckpointPolicy
            return choices.MUST_SAVE if candidate == kept else choices.PREFER_RECOMPUTE

        runs.clear()
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
        x = torch.ones(1, requires_grad=True)
        y = checkpoint.checkpoint(
            lambda x: op(x).sin(), x, use_reentrant=False, context_fn=contexts
        )
        y.backward()
        return len(runs)

    op = operator(kernel, backward=lambda grad, x: 2 * x * grad)
    assert (count_runs(op._opoverload.overloadpacket), count_runs(op._opoverload)) == (2, 1)

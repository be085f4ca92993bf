"""Autotune configs that are wrong only at some sizes, or only after the tuning has run them."""

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from opwright import audit  # noqa: E402

pytestmark = pytest.mark.slow


@triton.jit
def row_sum(x, out, rows, width, EVEN: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr):
    row, total = tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros((16,), tl.float32)
    for start in range(0, width // BLOCK * BLOCK if EVEN else width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tile = tl.load(x + row[:, None] * width + i, (row[:, None] < rows) & (i < width), 0.0)
        total += tl.sum(tile, 1)
    if ADDS:
        tl.atomic_add(out + row, total, row < rows)
    else:
        tl.store(out + row, total, row < rows)


def configs_check(blocks, even=None, adds=None, **options):
    """`even` is the size whose multiples take the path without masks. The block `adds` does so."""
    configs = [triton.Config({"BLOCK": block, "ADDS": block == adds}) for block in blocks]
    tuner = triton.autotune(configs, ["rows", "width"], **options)(row_sum)

    def launch(x):
        (rows, width), out = x.shape, x.new_zeros(len(x))
        is_even = bool(even) and width > 64 and width % even == 0
        tuner[(triton.cdiv(rows, 16),)](x.contiguous(), out, rows, width, is_even)
        return out

    return audit(launch, [(torch.randn(4, 8),)], lambda x: x.sum(1), only="configs")["configs"]


def test_a_size_that_is_a_multiple_of_the_smaller_block_alone():
    finding = configs_check([32, 64], even=32)
    assert finding.outcome == "failed" and "'BLOCK': 64" in finding.message
    assert configs_check([32, 64], even=64).outcome == "passed"


def test_a_size_at_which_every_config_is_wrong():
    finding = configs_check([64, 128], even=32)
    assert finding.outcome == "failed" and "a part of the last block" in finding.hint


def test_a_later_config_that_adds_to_what_its_trial_left():
    finding = configs_check([32, 64], adds=64)
    assert "'ADDS': True" in finding.message and "reset_to_zero" in finding.hint
    assert configs_check([32, 64], adds=64, reset_to_zero=["out"]).outcome == "passed"


def test_a_config_that_the_compiler_refuses():
    finding = configs_check([32, 48])
    assert finding.outcome == "failed" and "'BLOCK': 48" in finding.message


def test_a_config_that_is_pruned_at_small_sizes():
    def prune(configs, arguments, **options):
        return configs if arguments["width"] > 200 else configs[:1]

    finding = configs_check([32, 256], even=128, prune_configs_by={"early_config_prune": prune})
    assert finding.outcome == "failed" and "'BLOCK': 256" in finding.message

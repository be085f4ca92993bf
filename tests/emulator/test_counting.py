"""`count` gives the numbers that can be worked out by hand."""

from pathlib import Path

import pytest
import torch

from opwright import emulator
from opwright.emulator import KernelFault, Launch, Traffic, count

pytestmark = pytest.mark.slow

# The loads and then the stores of one warp, each as (accesses, bytes, transactions).
# 32 neighbouring floats are 128 bytes, which are four sectors.
ROW, VECTORS, NONE = (32, 128, 4), (32, 512, 16), (0, 0, 0)
EXPECTED = {
    "coalesced": (ROW, ROW),
    "shifted": ((32, 128, 5), ROW),
    "permuted": (ROW, ROW),
    "every_second": ((32, 128, 8), ROW),
    "strided": ((32, 128, 32), (32, 128, 32)),
    "broadcast": ((32, 128, 1), ROW),
    "bytes": ((32, 32, 1), (32, 32, 1)),
    "vector_copy": (VECTORS, VECTORS),
    "vector_load": (VECTORS, ROW),
    "vector_store": (ROW, VECTORS),
    "vector_in_place": (VECTORS, VECTORS),
    "four_scalars": ((4 * 32, 512, 4 * 16), ROW),
    "three_floats": ((3 * 32, 384, 3 * 12),) * 2,
    "eight_floats": ((2 * 32, 1024, 2 * 32),) * 2,
    "large_struct": ((256, 4096, 256),) * 2,
    "first_lanes": ((9, 36, 2), (9, 36, 2)),
    "two_branches": ((3 * 16, 192, 3 * 4), (2 * 16, 128, 2 * 4)),
    "one_function_twice": ((2 * 32, 256, 2 * 4), ROW),
    "uneven_loop": ((72, 288, 4 + 4 + 1), ROW),
    "branch_in_a_loop": ((528, 2112, 8 * (1 + 2 + 3 + 4)), ROW),
    "unaligned_struct": ((4 * 32, 512, 4 * 16),) * 2,
    "loop_with_barrier": ((3 * 32, 384, 3 * 4),) * 2,
    "one_counter": ((2 * 32, 256, 4 + 1), (32, 128, 1)),
    "other_memory": (NONE, ROW),
}


@pytest.fixture(scope="module")
def run():
    source = Path(__file__).parent / "kernels" / "counted.cu"
    emulator.load("counted", source, None, ["-DUSE_CUDA"], is_python_module=False)

    def launch(name, blocks=1, threads=32):
        torch.ops.counted.run(name, torch.ones(1024), torch.zeros(1024), blocks, 1, threads, 0)

    return launch


@pytest.mark.parametrize("name", EXPECTED)
def test_one_warp(run, name):
    with count() as launches:
        run(name)
        with emulator.emulate(reverse=True):
            run(name)
    loads, stores = (Traffic(*numbers) for numbers in EXPECTED[name])
    assert launches == [Launch(name, (1, 1, 1), (32, 1, 1), loads, stores)] * 2


def test_warps_and_blocks_share_no_transaction(run):
    with count() as launches:
        run("broadcast", threads=72)
        run("coalesced", blocks=2, threads=36)
    broadcast, coalesced = launches
    assert (broadcast.warps, broadcast.loads) == (3, Traffic(72, 288, 3))
    # The second block starts in the middle of a sector.
    assert (coalesced.warps, coalesced.loads) == (4, Traffic(72, 288, (4 + 1) + (5 + 1)))


def test_far_end_gives_the_whole_grid_and_one_blocks_traffic(run):
    with count() as launches, emulator.far_end():
        run("coalesced", blocks=20)
    assert launches == [Launch("coalesced", (20, 1, 1), (32, 1, 1), Traffic(*ROW), Traffic(*ROW))]


def test_a_faulty_launch_is_left_out_and_leaves_nothing_behind(run):
    with count() as launches:
        with pytest.raises(KernelFault, match="^out_of_bounds"):
            run("overrun")
        run("coalesced")
    assert [(each.kernel, each.loads) for each in launches] == [("coalesced", Traffic(*ROW))]


def test_each_block_gets_the_launches_inside_it(run):
    run("strided")
    with count() as outer:
        run("shifted")
        with count() as inner:
            run("coalesced")
        run("broadcast")
    run("strided")
    assert [each.kernel for each in outer] == ["shifted", "coalesced", "broadcast"]
    assert inner == outer[1:2]
    assert outer[0].loads == Traffic(32, 128, 5)

"""The emulator names each fault, and raises no false alarm."""

import os
import pickle
import platform
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opwright import emulator
from opwright.emulator import KernelFault

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).parent / "kernels"
FAULTS = {
    "race": """plus_in_place_of_atomic plus_between_blocks no_barrier no_barrier_but_lucky
        no_second_barrier lanes_in_step syncwarp_between_warps syncwarp_of_half_a_warp
        different_values neighbour_in_another_block zeroed_by_one_block read_before_all_have_added
        counter_without_fence counter_with_block_fence byte_inside_a_word device_variable
        structs_through_a_call maximum_by_exchange shuffle_as_barrier
        atomic_of_a_block_between_blocks flag_at_another_address shuffle_before_an_overwrite
        vote_before_an_overwrite stencil_in_a_loop_before_a_shuffle""",
    "out_of_bounds": """one_read_too_many one_write_too_many before_the_start far_away null_pointer
        long_memcpy past_shared past_dynamic_shared atomic_past_the_end past_a_local_array
        past_a_constant_array past_an_array_through_a_call before_a_local_array
        past_one_of_two_arrays past_a_constant_array_step_by_step into_the_next_member
        into_the_next_row atomic_into_the_next_row into_the_next_struct
        wide_store_into_the_next_row past_a_std_array past_a_struct_through_a_call
        past_a_vector_step_by_step
        past_an_array_with_constructors past_an_array_before_a_label""",
    "misaligned": "misaligned_load misaligned_store",
    "uninitialized": """half_written_shared written_by_the_first_block_only histogram_not_zeroed
        unset_sum unset_minimum unset_count unset_turns unset_index unset_by_a_constructor
        unset_beside_a_default unset_vector unset_union unset_after_a_label
        unset_in_its_own_value unset_in_its_own_brackets unset_in_its_own_braces
        unset_in_an_initialiser_list unset_beside_a_method unset_in_a_padded_struct""",
    "barrier": """barrier_in_a_branch shuffle_in_a_branch shuffle_from_a_lane_that_returned
        mask_without_own_lane maximum_with_a_lane_that_returned shuffle_of_width_12
        two_barriers_on_one_line absent_lane_times_zero one_barrier_from_two_branches
        one_barrier_twice_in_a_macro""",
    "undefined": "wide_cast wide_shift",
}


@pytest.fixture(scope="module")
def run():
    emulator.load("faulty", KERNELS / "faulty.cu", None, ["-DUSE_CUDA"], is_python_module=False)

    def launch(name, x=None, out=None, grid=(2, 1), threads=64, shared=128):
        x = torch.arange(1.0, 129.0) if x is None else x
        out = torch.zeros(128) if out is None else out
        torch.ops.faulty.run(name, x, out, *grid, threads, shared)
        return out

    return launch


def marked_lines(kernel):
    text = (KERNELS / "faulty.cu").read_text()
    start = text.index(f"KERNEL({kernel})")
    lines = text[start : text.index("\n}\n", start)].split("\n")
    numbered = enumerate(lines, text.count("\n", 0, start) + 1)
    marked = [f"faulty.cu:{n}: {line.strip()}" for n, line in numbered if line.endswith("// !")]
    assert marked
    return marked


def assert_recovered(run):
    assert torch.equal(run("copy"), torch.arange(1.0, 129.0))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("kind", "kernel"), [(kind, name) for kind, names in FAULTS.items() for name in names.split()]
)
def test_a_fault_is_named(run, kind, kernel, reverse):
    with emulator.emulate(reverse=reverse), pytest.raises(KernelFault) as caught:
        run(kernel)
    message = str(caught.value)
    assert (caught.value.kind, caught.value.kernel) == (kind, kernel), message
    for line in marked_lines(kernel):
        assert line in message
    threads = set(re.findall(r"thread \(\d+, 0, 0\) of block \([01], 0, 0\)", message))
    assert len(threads) >= 1 + (kind == "race")
    assert_recovered(run)


def test_a_race_is_found_when_the_numbers_are_right(run):
    with pytest.raises(KernelFault, match="race"):
        run("plus_in_place_of_atomic", torch.zeros(128))


def test_a_view_ends_where_its_elements_end_and_nothing_beyond_is_written(run):
    whole = torch.zeros(256)
    run("copy", out=whole)
    whole.zero_()
    with pytest.raises(KernelFault, match=r"at byte 512 of a tensor of shape \[128\]"):
        run("one_write_too_many", out=whole[:128])
    assert not whole[128:].any()


@pytest.mark.parametrize(
    ("kernel", "launch", "words"),
    [
        ("copy", {"grid": (0, 1)}, "no size may be 0"),
        ("copy", {"threads": 1025}, "at most 1024 threads"),
        ("copy", {"grid": (1, 65536)}, "stop at 65535"),
        ("copy", {"grid": (-5, 1)}, "negative"),
        ("copy", {"shared": 49153}, "49153 bytes of shared memory"),
        ("with_static_shared", {"shared": 20000}, "52768 bytes of shared memory"),
        ("bounded", {"threads": 65}, "__launch_bounds__ allows 64"),
    ],
)
def test_a_launch_that_a_gpu_refuses(run, kernel, launch, words):
    with pytest.raises(KernelFault, match=words) as caught:
        run(kernel, **launch)
    assert caught.value.kind == "launch"
    assert re.search(r"by_name.cuh:\d+: kernel<<<", str(caught.value))
    assert_recovered(run)


def test_a_failed_assert_is_an_error_and_no_fault(run):
    with pytest.raises(RuntimeError, match="device-side assert triggered") as caught:
        run("failed_assert")
    assert not isinstance(caught.value, KernelFault)
    assert "thread (6, 0, 0) of block (1, 0, 0)" in str(caught.value)
    assert marked_lines("failed_assert")[0] in str(caught.value)
    assert_recovered(run)


def test_a_missing_return(run):
    with pytest.raises(RuntimeError, match="(?s)without the `return`.*forgets_its_result"):
        run("no_return")


def test_an_overrun_that_lands_in_another_tensor_is_found_and_undone(run):
    whole = torch.ones(256)
    assert run("either_tensor", x=whole[128:], out=whole[:128]).eq(2).all()
    with pytest.raises(KernelFault, match="(?s)at byte 512 .* lands in another tensor"):
        run("shifted_ones", x=whole[128:], out=whole[:128])
    assert whole.eq(2).all()
    run("ones_from_an_offset", x=whole[128:].zero_(), out=whole[:128])
    with pytest.raises(KernelFault, match="lands in another tensor"):  # with every index
        run("ones_from_an_offset", x=whole[128:].fill_(128), out=whole[:128])
    assert whole[128:].eq(128).all()
    run("ones_up_to_an_end", x=whole[:128], out=whole[128:])  # which is no overrun


@pytest.mark.parametrize("size", [64, 2**25])
def test_so_is_an_overrun_of_a_pointer_from_a_table(run, size):
    first, second = torch.empty(3 * size).split(size)[1:]
    table = torch.tensor([first.data_ptr(), second.data_ptr(), 0])
    run("ones_through_a_table", x=table)
    assert first[:64].eq(1).all() and second[:64].eq(1).all()
    table[2] = size
    with pytest.raises(KernelFault, match="lands in another tensor"):
        run("ones_through_a_table", x=table)
    assert table.tolist() == [first.data_ptr(), second.data_ptr(), size]


@pytest.mark.parametrize(("kernel", "words"), [("wide_cast", "saturate"), ("narrow_cast", "wrap")])
def test_a_cast_says_what_a_gpu_would_do(run, kernel, words):
    with pytest.raises(KernelFault, match=f"a GPU would {words}"):
        run(kernel)


def test_a_kernel_may_not_call_host_code(run):
    with pytest.raises(KernelFault, match=r"(?s)calls `twice`.*faulty.cu:\d+: float twice"):
        run("calls_host_code")


def test_a_kernel_may_read_between_the_elements_of_a_view_but_not_write_there(run):
    whole = torch.zeros(256)
    assert run("copy", x=torch.ones(256)[::2]).eq(1).all()
    with pytest.raises(KernelFault, match="writes byte 4 .* between that view's elements"):
        run("copy", out=whole[::2])
    assert not whole[1::2].any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps a division by zero")
def test_the_process_survives_a_division_by_zero(run):
    with pytest.raises(RuntimeError, match="divides an integer by zero"):
        run("divides_by_zero")
    assert_recovered(run)


@pytest.mark.parametrize("kernel", ["never_ends", "counts_for_ever"])
def test_ctrl_c_ends_a_kernel_that_never_ends(run, kernel):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            run(kernel)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
    assert_recovered(run)


def test_the_far_end_shows_a_32_bit_index(run):
    n = 2**31 + 128
    x = torch.empty(n)
    with emulator.far_end():
        run("index_of_64_bits", x, grid=(n // 64, 1))
        assert x[-64:].eq(1).all()
        with pytest.raises(KernelFault, match="32-bit index has overflowed") as caught:
            run("index_of_32_bits", x, grid=(n // 64, 1))
    assert marked_lines("index_of_32_bits")[0] in str(caught.value)


def test_each_python_thread_gets_its_own_outcome(run):
    def outcome(i):
        try:
            return run("no_barrier" if i % 2 else "copy").sum().item()
        except KernelFault as fault:
            return pickle.loads(pickle.dumps(fault)).kind

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, range(12))) == [128 * 129 / 2, "race"] * 6


def waived(kind, kernel, which=0):
    return emulator.waive(kind, marked_lines(kernel)[which].partition(": ")[0])


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("out_of_bounds", "one_read_too_many"),
        ("out_of_bounds", "past_a_local_array"),
        ("race", "no_barrier"),
        ("race", "read_before_all_have_added"),
        ("uninitialized", "half_written_shared"),
        ("uninitialized", "unset_vector"),
        ("barrier", "two_barriers_on_one_line"),
        ("undefined", "wide_cast"),
    ],
)
def test_a_fault_is_waived_only_by_its_own_kind_and_line(run, kind, kernel):
    with waived(kind, kernel):
        run(kernel)
    for other in (waived("launch", kernel), emulator.waive(kind, "faulty.cu:1")):
        with other, pytest.raises(KernelFault, match=kind):
            run(kernel)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_waived_store_is_held_back_and_the_launch_goes_on(run, reverse):
    whole = torch.zeros(256)
    with waived("out_of_bounds", "structs_past_the_end"), emulator.emulate(reverse=reverse):
        run("structs_past_the_end", x=(x := torch.ones(128)), out=whole[:127])
    assert whole.tolist() == [1] * 127 + [0] * 129 and x.eq(2).all()


def test_a_waiver_hides_neither_a_second_fault_nor_a_launch_that_cannot_go_on(run):
    second = pytest.raises(KernelFault, match=r"x\[GID\] \+= 1")
    with waived("out_of_bounds", "structs_past_the_end"), second:
        run("structs_past_the_end", x=torch.ones(256)[:127], out=torch.ones(256)[:127])
    with waived("barrier", "shuffle_in_a_branch"), pytest.raises(KernelFault, match="incomplete"):
        run("shuffle_in_a_branch")


@pytest.mark.parametrize("gap", [0, 32])
def test_a_waiver_lets_no_store_land_in_another_tensor(run, gap):
    whole = torch.zeros(320)
    refused = pytest.raises(KernelFault, match="(?s)writes.*lands in another tensor")
    with (
        waived("out_of_bounds", "strided_ones"),
        waived("out_of_bounds", "strided_ones", 1),
        refused,
    ):
        run("strided_ones", x=whole[:128], out=whole[128 + gap : 256 + gap])
    assert not whole[128:].any()

"""wmma, ldmatrix, cp.async, named barriers and blocks that wait: their results and their faults."""

import itertools
import re
import shutil

import by_name
import pytest
import torch

from opwright.emulator import KernelFault, count, emulate, load_kernels

pytestmark = pytest.mark.slow

SOUND, FAULTY = by_name.KERNELS / "tensor_cores.cu", by_name.KERNELS / "faulty_tiles.cu"
TYPES = ["float16_float32", "float16_float16", "bfloat16_float32", "int8_int32", "uint8_int32"]
WMMA = [*itertools.product(["16_16_16", "32_8_16", "8_32_16"], TYPES)]
WMMA += [("16_16_8", "float32_float32"), ("8_8_4", "float64_float64")]


@pytest.fixture(scope="module", params=by_name.PLACES)
def run(request):
    return by_name.load(SOUND, request.param)


@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize(("shape", "types"), WMMA)
def test_wmma(run, shape, types, order):
    m, n, k = map(int, shape.split("_"))
    operand, total = (getattr(torch, name) for name in types.split("_"))
    lowest = 250 if operand == torch.uint8 else -3  # small integers, so that each sum is exact
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randint(lowest, lowest + 6, (3, 32, 32), generator=generator)
    turned = (lambda x: x) if order == "row" else torch.t
    memory = [turned(x).to(t).flatten() for x, t in [(a, operand), (b, operand), (c, total)]]
    memory = [torch.nn.functional.pad(x.view(torch.uint8), (0, 4096 - x.nbytes)) for x in memory]
    out = run(f"wmma_{shape}_{types}_{order}", torch.cat(memory), 2048).view(total)
    expected = torch.zeros(32, 32, dtype=total)
    expected[:m, :n] = a[:m, :k] @ b[:k, :n] + c[:m, :n]
    assert torch.equal(turned(out[:1024].view(32, 32)), expected)


def test_the_elements_of_an_accumulator_are_those_of_two_mmas(run):
    lane, i = torch.arange(32)[:, None], torch.arange(8)
    expected = 16 * (lane // 4 + i // 2 % 2 * 8) + lane % 4 * 2 + i % 2 + i // 4 * 8
    out = run("elements_of_an_accumulator", torch.arange(256.0), 256)
    assert torch.equal(out.view(32, 8), expected.float())


@pytest.mark.parametrize("name", ["1", "2", "4", "1_trans", "2_trans", "4_trans", "movmatrix"])
def test_ldmatrix(run, name):
    matrices = torch.arange(256, dtype=torch.int16).view(4, 8, 8)
    out = run(name if name == "movmatrix" else f"ldmatrix_{name}", matrices, 128)
    number = 1 if name == "movmatrix" else int(name[0])
    expected = (matrices if name.isdigit() else matrices.mT).reshape(4, 32, 2)[:number]
    assert torch.equal(out.view(torch.int16).view(32, 4, 2).transpose(0, 1)[:number], expected)


@pytest.mark.parametrize("kernel", re.findall(r"KERNEL\((sum_\w+)\)", SOUND.read_text()))
def test_sums(run, kernel):
    x = torch.randperm(256, generator=torch.Generator().manual_seed(0)).float()
    assert [run(kernel, x, 512, 4, 64, 256)[0] for _ in range(2)] == [255 * 256 / 2] * 2


def test_their_accesses_are_counted():
    launch = by_name.load(SOUND, "forward")
    with count() as launches:
        launch("ldmatrix_4", torch.zeros(128), 128)
        launch("wmma_16_16_16_float16_float32_row", torch.zeros(3072), 2048)
        launch("sum_in_two_stages", torch.zeros(256), 1, 4, 64)

    def found(i, *kind):
        lines = [line for line in launches[i].lines if (line.space, line.kind) == kind]
        return [sum(getattr(line, name) for line in lines) for name in ("bytes", "transactions")]

    assert found(0, "shared", "load") == [512, 4]
    assert (found(1, "global", "load")[0], found(1, "global", "store")) == (2048, [1024, 32])
    assert found(2, "shared", "store") == [1024, 16]


FAULTS = {
    "no_wait": ("race", "has not been waited for"),
    "no_commit": ("race", "has not been waited for"),
    "waits_for_one_group_too_few": ("race", "has not been waited for"),
    "barrier_before_the_wait": ("race", "after that wait|after the wait"),
    "refilled_while_it_is_read": ("race", "its refill|the refill|after the wait"),
    "overwritten_in_flight": ("race", "has not been waited for"),
    "source_overwritten": ("race", "overwritten before the wait"),
    "two_groups_at_one_barrier": ("barrier", "a barrier of its own"),
    "ldmatrix_with_no_barrier": ("race", "__syncthreads"),
    "named_barrier_for_each_warp": ("race", "nothing orders them"),
    "write_after_arriving": ("race", "nothing orders them"),
    "relaxed_flag": ("race", "Blocks run in any order"),
    "ldmatrix_of_an_unwritten_row": ("uninitialized", "byte 112 of __shared__ s"),
    "fragment_not_filled": ("uninitialized", "`sums`"),
    "output_under_a_predicate": ("uninitialized", "output of the asm statement"),
    "misaligned_row": ("misaligned", "a row for ldmatrix"),
    "misaligned_copy": ("misaligned", "cp.async"),
    "misaligned_tile": ("misaligned", "16 past a multiple of 32"),
    "misaligned_leading_dimension": ("misaligned", "leading dimension of 72 bytes"),
    "tile_past_the_end": ("out_of_bounds", "of `x`"),
    "copy_past_the_end": ("out_of_bounds", "at byte 2048 of `x`"),
    "row_past_the_end": ("out_of_bounds", "at byte 112 of __shared__ s"),
    "global_pointer_as_a_shared_address": ("out_of_bounds", "leads to no shared memory"),
    "ldmatrix_after_lanes_have_returned": ("barrier", "lane 8 has returned"),
    "ldmatrix_beside_a_barrier": ("barrier", "needs all 32"),
    "ldmatrix_from_two_branches": ("barrier", "different branches"),
    "a_tile_for_each_lane": ("barrier", "different values for the pointer"),
    "too_few_reach_a_named_barrier": ("barrier", "Only 32 threads"),
    "waits_for_a_flag_that_nobody_sets": ("barrier", "waits for ever"),
    "one_block_skips_the_grids_barrier": ("barrier", "returned without reaching it"),
}


@pytest.fixture(scope="module")
def faulty():
    return load_kernels(FAULTY)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_is_named(faulty, kernel, reverse):
    kind, words = FAULTS[kernel]
    with emulate(reverse=reverse), pytest.raises(KernelFault, match=words) as caught:
        faulty[kernel][2, 64](torch.arange(1.0, 513.0), torch.zeros(512))
    assert caught.value.kind == kind, caught.value
    text = FAULTY.read_text()
    start = text.index(f"KERNEL({kernel})")
    lines = enumerate(
        text[start : text.index("\n}\n", start)].split("\n"), text.count("\n", 0, start) + 1
    )
    marked = {f"faulty_tiles.cu:{number}" for number, line in lines if line.endswith("// !")}
    assert marked and marked <= caught.value.lines, caught.value


def test_a_long_loop_that_polls_and_ends_is_no_deadlock(faulty):
    faulty.gives_up_by_itself[1, 256](torch.zeros(1), out := torch.zeros(256))
    assert out.eq(1).all()


def test_more_waiting_blocks_than_fit_at_once(faulty):
    faulty.waits_for_all_blocks[256, 32](None, out := torch.zeros(1))
    assert out == 256
    with pytest.raises(KernelFault, match="All 256 blocks that fit at once are waiting"):
        faulty.waits_for_all_blocks[257, 32](None, torch.zeros(1))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", [SOUND, FAULTY], ids=lambda path: path.name)
def test_nvcc_takes_these_kernels(source, tmp_path):
    by_name.compile_with_nvcc(source, tmp_path)

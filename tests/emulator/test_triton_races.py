"""Races between Triton programs and inside one, and sound kernels that look like them."""

import inspect

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from opwright.emulator import KernelFault, emulate  # noqa: E402


@triton.jit
def racy(x, out, flags, HOW: tl.constexpr):
    me, i = tl.program_id(0), tl.arange(0, 128)
    row = x + me * 128
    if HOW == "add without an atomic":
        total = tl.load(out)  # !
        tl.store(out, total + tl.sum(tl.load(row + i)))  # !
    elif HOW == "one program clears":
        tl.store(out + 1, 0.0, me == 0)  # !
        tl.atomic_add(flags, 1)
        tl.atomic_add(out + 1, 1.0)  # !
    elif HOW == "rows of another program":
        ahead = tl.load(row + 128 + i, me < 3)  # !
        tl.store(row + i, ahead)  # !
    elif HOW == "different values":
        tl.store(out, me + 1)  # !
    elif HOW == "read before all have added":
        tl.atomic_add(out, 1.0)  # !
        tl.store(out + 1 + me, tl.load(out, me == 3))  # !
    elif HOW == "relaxed counter":
        tl.store(out + me, me + 1)  # !
        if tl.atomic_add(flags, 1, sem="relaxed") == 3:
            tl.store(out + 4, tl.sum(tl.load(out + tl.arange(0, 4))))  # !
    elif HOW == "bytes of a word":
        tl.store(flags, 7, me == 0)  # !
        tl.store(flags.to(tl.pointer_type(tl.int8)) + 3, 9, me == 1)  # !
    elif HOW == "inside: reversed in place":
        values = tl.load(row + i)  # !
        tl.store(row + 127 - i, values)  # !
    elif HOW == "inside: stencil":
        left = tl.load(row + i - 1, i > 0)  # !
        tl.store(row + i, left + tl.load(row + i))  # !
    elif HOW == "inside: load of a store":
        tl.store(row + i, i)  # !
        tl.store(out + me * 128 + i, tl.load(row + 127 - i))  # !
    elif HOW == "inside: a sum that one warp makes":
        tl.store(row + i, i)  # !
        scale = tl.sum(tl.load(flags + tl.arange(0, 4)))
        tl.store(out + me * 128 + i, scale + tl.load(row + 127 - i))  # !
    elif HOW == "inside: one over zeros":
        tl.store(row + i, 0.0)  # !
        tl.store(row + 77, 1.0)  # !
    elif HOW == "inside: a scalar that all use":
        length = tl.load(flags + me)  # !
        tl.store(row + i, length)
        tl.store(flags + me, length + 1)  # !
    elif HOW == "inside: a few that all use":
        scales = tl.load(out + me * 4 + tl.arange(0, 4))  # !
        tl.store(row + tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32), scales[:, None])
        tl.store(out + me * 4 + tl.arange(0, 4), scales + 1)  # !
    elif HOW == "inside: a flag that all branch on":
        if tl.load(flags + me) == 0:  # !
            tl.store(row + i, 0.0)
            tl.store(flags + me, 1)  # !
    elif HOW == "tasks from a queue":
        while tl.atomic_add(flags, 1) < 6:
            tl.store(out + i, tl.load(out + i) + 1)  # !
    elif HOW == "late tasks from a queue":
        task = tl.atomic_add(flags, 1)
        while task < 12:
            tl.store(out + tl.minimum(task, 10), task + 1)  # !
            task = tl.atomic_add(flags, 1)
    elif HOW == "tasks that are far apart":
        task = tl.atomic_add(flags, 1)
        while task < 64:
            tl.store(out + task % 32, task + 1)  # !
            task = tl.atomic_add(flags, 1)
    elif HOW == "inside: a flag after a lock":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.atomic_xchg(flags, 0)
        if tl.load(out + me) == 0:  # !
            tl.store(row + i, 0.0)
            tl.store(out + me, 1.0)  # !
    elif HOW == "inside: a flag after a claim that is no lock":
        if tl.atomic_cas(flags + me, 0, 1) == 0 and tl.load(out + me) == 0:  # !
            tl.store(row + i, 0.0)
            tl.store(out + me, 1.0)  # !
    elif HOW == "inside: a flag of a task":
        task = tl.atomic_add(flags, 1)
        if tl.load(out + task) == 0:  # !
            tl.store(row + i, 0.0)
            tl.store(out + task, 1.0)  # !
    elif HOW == "inside: each warp polls for itself":
        tl.store(row + i, i)  # !
        if tl.load(flags, volatile=True) == 0:
            tl.store(out + me * 128 + i, tl.load(row + 127 - i))  # !
    elif HOW == "inside: repeated index":
        tl.store(row + i // 2, i)  # !


@triton.jit
def wait_for_all(counter):
    tl.debug_barrier()
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < tl.num_programs(0):
        pass


@triton.jit
def sound(x, out, flags, HOW: tl.constexpr):
    me, i = tl.program_id(0), tl.arange(0, 128)
    row = x + me * 128
    values = tl.load(row + i)
    if HOW == "atomics":
        tl.atomic_add(out + i % 1, values)
    elif HOW == "equal values":
        tl.store(flags + i // 2 % 4, 1)
        tl.debug_barrier()
        tl.atomic_add(out, tl.sum(values) * tl.load(flags))
    elif HOW == "lock":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.store(out, tl.load(out) + tl.sum(values))
        tl.atomic_xchg(flags, 0)
    elif HOW == "lock with a count":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        total = tl.sum(values)
        if tl.load(flags + 1) == 0:
            tl.store(flags + 1, 1)
        else:
            total += tl.load(out)
        tl.store(out, total)
        tl.atomic_xchg(flags, 0)
    elif HOW == "tasks from a queue":
        task = tl.atomic_add(flags, 1)
        while task < 8:
            own = out + 64 + me * 64 + tl.arange(0, 64)
            tl.store(own, tl.load(x + task * 64 + tl.arange(0, 64)))
            tl.atomic_add(out, tl.sum(tl.load(own)))
            task = tl.atomic_add(flags, 1)
    elif HOW == "all wait for all, twice":
        tl.store(out + 1 + me, tl.sum(values))
        wait_for_all(flags)
        tl.store(out + 8 + me, tl.load(out + 1 + (me + 1) % 4))
        wait_for_all(flags + 1)
        tl.atomic_add(out, tl.load(out + 8 + (me + 1) % 4))
    elif HOW == "a few in place before their sum":
        own = out + 64 + me * 64 + tl.arange(0, 64)
        updated = tl.load(own) + 2
        tl.store(own, updated)
        tl.atomic_add(out + i % 1, values * (tl.sum(updated) / 128))
    elif HOW == "last program":
        tl.store(out + 1 + me, tl.sum(values))
        if tl.atomic_add(flags, 1) == 3:
            tl.store(out, tl.sum(tl.load(out + 1 + tl.arange(0, 4))))
            tl.store(flags, 0)
    elif HOW == "in place":
        for _ in range(2):
            tl.store(row + i, tl.load(row + i) * 2)
            tl.store(flags + me, tl.load(flags + me) + 1)
        tl.atomic_add(out + i % 1, tl.load(row + i) / 4)
    elif HOW == "barrier":
        tl.debug_barrier()
        tl.store(row + 127 - i, values)
        tl.debug_barrier()
        tl.atomic_add(out + i % 1, tl.load(row + i))
    elif HOW == "store after a reduction":
        sums = tl.sum(tl.load(row + tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)), 1)
        tl.store(row + tl.arange(0, 4) * 32, sums)
        tl.atomic_add(out, tl.sum(sums))
    elif HOW == "pairs in place":
        even, odd = tl.split(values.reshape(64, 2))
        tl.store(row + 2 * tl.arange(0, 64), even + odd)
        tl.atomic_add(out, tl.sum(even + odd))


def cases(kernel):
    """Each branch's name, with the lines in it that a report must show."""
    found = {}
    for line in inspect.getsource(kernel.fn).splitlines():
        if "HOW ==" in line:
            found[line.split('"')[1]] = marked = []
        elif line.endswith("# !"):
            marked.append(line.strip())
    return found


def launch(kernel, how, reverse=False, **options):
    x, out, flags = torch.arange(512.0), torch.zeros(512), torch.zeros(4, dtype=torch.int32)
    with emulate(reverse=reverse):
        kernel[(4,)](x, out, flags, how, **options)
    return out


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("how", cases(racy))
def test_a_race_is_named_with_both_lines(how, reverse):
    with pytest.raises(KernelFault) as caught:
        launch(racy, how, reverse)
    report = caught.value.detail
    assert caught.value.kind == "race" and all(line in report for line in cases(racy)[how]), report
    assert ("two parts of program" in report) == how.startswith("inside")
    assert report.count("program (") == 2 - how.startswith("inside")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("how", cases(sound))
def test_a_sound_kernel_raises_no_alarm(how, reverse):
    assert launch(sound, how, reverse)[0] == 511 * 512 / 2


def test_one_warp_needs_no_barrier():
    assert launch(racy, "inside: load of a store", num_warps=1)[:2].tolist() == [127, 126]


@triton.jit
def fill_once(flag, out, calls):
    tl.atomic_add(calls, 1)
    if tl.load(flag) == 0:
        tl.store(out + tl.arange(0, 256), 1.0)
        tl.store(flag, 1)


def test_an_atomic_that_is_no_lock_hides_no_race():
    flag, calls = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with emulate(), pytest.raises(KernelFault, match="two parts of program .* of `flag`"):
        fill_once[(1,)](flag, torch.zeros(256), calls)

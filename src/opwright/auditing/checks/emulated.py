"""What only the emulator can see: a faulty launch, and one that it warns of."""

from collections.abc import Mapping

from opwright.auditing import messages
from opwright.auditing.calls import Call, Change
from opwright.auditing.checks.declaring import check
from opwright.auditing.checks.sizes import raise_fault_at_some_size
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import (
    Failed,
    Inapplicable,
    Mismatch,
    NotRun,
)
from opwright.emulator.news import Warned

FAULT_HINTS: dict[str, str] = {
    "race": "Put a barrier (__syncthreads, or tl.debug_barrier) between two accesses of one block. "
    "Between blocks or programs, make the update atomic, or write to a second buffer.",
    "compile": "Change the line that Triton names, or refuse this input before the launch.",
    "out_of_bounds": "Compare the index with the size before the access, or mask it, and check on "
    "the host that the tensors have the shapes and strides that the kernel assumes.",
    "misaligned": "Use the wide type only if the pointer and the row length allow it.",
    "uninitialized": "Give the variable a value. If it is in shared memory, write it and wait at a "
    "barrier before any thread reads it.",
    "wrong_device": "Host code may use only the host's memory, and a kernel only the memory of its "
    "own GPU and functions that are marked __device__.",
    "undefined": "Clamp the value before the cast or the shift.",
    "barrier": "Every thread of a block must reach the same barrier, and every lane in a shuffle's "
    "mask the shuffle.",
    "launch": "Return before the launch if there is no work, and keep the grid, the block and the "
    "shared memory within a GPU's limits by looping.",
    "assertion": "On a GPU, a failed assertion in a kernel ends all use of the GPU in that "
    "process. Make the kernel handle this input, or refuse it on the host, before the launch.",
}
TF32_NOTE = (
    "In kernel {}, tl.dot keeps only 10 of a float32's 23 bits, as on a GPU. If the error is "
    'about 0.001 of the result, pass input_precision="ieee" to tl.dot, or rtol=0.01 to the audit'
)


def need_the_emulator(trial: Trial) -> None:
    if not trial.emulated:
        on_a_gpu = any(t.is_cuda for sample in trial.samples for t in sample.tensors.values())
        raise (NotRun if on_a_gpu else Inapplicable)("no kernel ran in the emulator")


def judge_warnings(warnings: Mapping[Warned, Call]) -> tuple[Failed | None, tuple[str, ...]]:
    """Return the failure that the emulator's warnings amount to, or else a note."""
    notes = []
    for warning, call in warnings.items():
        # A GPU saturates a cast to 32 or 64 bits, which for an extreme value is often meant.
        extreme = Change.EDGE in call.changes and messages.SATURATING_CAST.search(warning.message)
        if guess := call.guess or ("values this extreme can occur" if extreme else ""):
            notes.append(f"If {guess}, then on {call}, {warning.message}")
            continue
        seen = Mismatch("a launch with no warning", warning.message)
        hint = "The result here may be right, but on a GPU it need not be. Change the line above."
        return Failed(f"the emulator warns of kernel {warning.kernel}", call, seen, hint), ()
    return None, tuple(notes[:1])


@check("kernel_fault", "Run the kernel in the emulator, with emulate=, or --emulate.")
def kernel_fault(trial: Trial) -> str:
    """A fault or a warning that another check meets is this one's finding too. See findings.py."""
    need_the_emulator(trial)
    raise_fault_at_some_size(trial)
    return "no fault at the sizes tried, emulated on the CPU"

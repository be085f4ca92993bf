"""The flags that the emulator gives the C++ compiler."""

import sys

from opwright.emulator.cuda.functions import DEVICE, HOST

MACOS = sys.platform == "darwin"
COMMON = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv", "-w"]
COMMON += ["-U_FORTIFY_SOURCE", "-fno-omit-frame-pointer", "-fno-stack-protector", "-Wno-narrowing"]
if MACOS:  # before any header, or ucontext_t has no room for the registers
    COMMON += ["-D_XOPEN_SOURCE=700", "-D_DARWIN_C_SOURCE"]
AS_CUDA = ["-D__CUDACC__", "-D__NVCC__", "-D__CUDACC_VER_MAJOR__=12", "-D__CUDACC_VER_MINOR__=8"]
AS_CUDA += ["-D__CUDA_ARCH__=800", f"-D__host__={HOST}", f"-D__device__={DEVICE}"]
# torch's build defines these, so that a half is never converted by accident.
NO_HALF_OPERATORS = [
    f"-D__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]
# The compiler reports each access to runtime/hooks.h, and may add none that the source lacks.
CHECKED = ["-O1", "-gdwarf-4", "-g1", "-fno-finite-loops"]
CHECKED += ["-fsanitize=thread,alignment,return,float-cast-overflow,shift-exponent"]
CHECKED += ["-fno-optimize-sibling-calls", "-fno-math-errno", "-ffp-contract=off"]
CHECKED += [f"-fno-builtin-{name}" for name in ("memcpy", "memmove", "memset")]
CHECKED_BY_GCC = ["--param=tsan-distinguish-volatile=1", "-fno-tree-loop-im"]
CHECKED_BY_GCC += ["--param=tsan-instrument-func-entry-exit=0"]
CHECKED_BY_GCC += ["-fstack-reuse=none"]  # or an unset value could become a struct's padding
CHECKED_BY_GCC += ["-fno-lifetime-dse"]  # or a constructor would discard an unset member's value
CHECKED_BY_GCC += ["-fno-tree-sra"]  # or it splits the load of a float4, which then counts as four
CHECKED_BY_CLANG = ["-mllvm", "-tsan-distinguish-volatile", "-fno-sanitize-thread-func-entry-exit"]
CHECKED_BY_CLANG += ["-mllvm", "-tsan-instrument-read-before-write"]
# These find a pointer past an array that has no margins. Clang's ends in a trap.
ARRAYS_BY_GCC, ARRAYS_BY_CLANG = "-fsanitize=object-size", "-fsanitize=local-bounds"
# In a C++ file, all that can go wrong is that the host uses the GPU's memory.
WATCHED = ["-O0", "-gdwarf-4", "-g1", "-fsanitize=thread"]
# On torch's headers GCC would spend a quarter of its time collecting garbage, and free little.
COLLECT_RARELY = ["--param=ggc-min-heapsize=1048576"]  # in kB


def for_compiling(is_cuda: bool, is_clang: bool) -> list[str]:
    own = CHECKED_BY_CLANG if is_clang else [*CHECKED_BY_GCC, *COLLECT_RARELY]
    arrays = ARRAYS_BY_CLANG if is_clang else ARRAYS_BY_GCC
    return [*CHECKED, *own, arrays] if is_cuda else [*WATCHED, *own]

"""`load` and `load_inline`: their arguments, their errors and their cache."""

import inspect
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from opwright import emulator
from opwright.emulator import BuildError, KernelFault
from opwright.emulator.cuda import compiler, nvcc, unchanged
from opwright.emulator.cuda.build import Build
from opwright.emulator.cuda.units import Source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::opwright.emulator.StreamWarning"),
]

FILL = """#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
__global__ void fill_kernel(float* x) {
  x[threadIdx.x] = VALUE;
}
void fill(torch::stable::Tensor x) { fill_kernel<<<1, 4>>>(x.mutable_data_ptr<float>()); }
STABLE_TORCH_LIBRARY(NAME, m) { m.def("fill(Tensor! x) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(NAME, CUDA, m) {
  // m.impl("commented_out", TORCH_BOX(&fill));
  m.impl("fill", TORCH_BOX(&fill));
}
"""
PTX = """__device__ inline float tanh_of(float x, float* more = nullptr) {
  asm volatile("testp.finite.f32 %0, %1;" : "+f"(x) : "f"(more[0]));
  return x;
}
"""


def inline(source, *flags):
    return emulator.load_inline(
        "any", "", source, extra_cuda_cflags=flags, is_python_module=False, no_implicit_headers=True
    )


def filled(namespace, n=4):
    x = torch.zeros(n)
    getattr(torch.ops, namespace).fill(x)
    return x.tolist()


@pytest.mark.parametrize("name", ["load", "load_inline"])
def test_the_arguments_are_torchs(name):
    from torch.utils import cpp_extension

    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (emulator, cpp_extension)
    )
    assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.default) for p in theirs.values()
    ]


def test_edited_source_replaces_the_kernel_and_nvccs_flags_do_no_harm():
    for value in (1, 2, 1):
        inline(FILL, "-DNAME=edited", "-O3", "--use_fast_math", "-arch=sm_80", f"-D VALUE={value}")
        assert filled("edited") == [value] * 4


def test_windows_files_in_a_folder_with_a_space(tmp_path):
    folder = tmp_path / "my kernels é"
    folder.mkdir()
    files = {
        "value.h": "#define VALUE \\\n 5\n#define NAME windows\n",
        "fill.cu": f'#include "value.h"\n{FILL}',
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    emulator.load("any", [folder / "fill.cu"], is_python_module=False)
    assert filled("windows") == [5] * 4
    with pytest.raises(KernelFault, match=r"fill.cu:5: x\[threadIdx.x\] = VALUE;$"):
        filled("windows", 3)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__global__ void k(float* x) {\n  x[0] = y;\n}", r"cuda.cu:2:\d+: error: .*\by\b"),
        ("__global__ void k(float*) {}\nvoid f() { k<<<1, 1>>>(1.5); }", r"cuda.cu:2:\d+: error"),
        (
            PTX + "__global__ void k(float* x) { *x = tanh_of(*x); }",
            "cuda.cu:2: .*`testp.finite.f32`, in inline PTX",
        ),
        ('__global__ void k() { asm("wgmma.fence.sync.aligned;"); }', "cuda.cu:1: .*`wgmma.fence"),
        ("\n#include <cutlass/gemm/device/gemm.h>", "cuda.cu:2: .* not support CUTLASS"),
        ("#include <thrust/shuffle.h>", "cuda.cu:1: .* not support <thrust/shuffle.h>"),
        (
            "#include <cub/cub.cuh>\ncub::BlockHistogram<int> a;",
            "cuda.cu:2: .* cub::BlockHistogram",
        ),
        (
            "#include <cub/cub.cuh>\nvoid f() { cub::DeviceScan::Other(); }",
            "cuda.cu:2: .* not support cub::DeviceScan::Other",
        ),
        ("#include <thrust/sort.h>\nvoid f() { thrust::merge(); }", "cuda.cu:2: .* thrust::merge"),
        ("\nvoid f() { cudaGraphCreate(0); }", "cuda.cu:2: .* not support cudaGraphCreate"),
        (
            "#include <mma.h>\nusing namespace nvcuda;\nvoid f() { wmma::bmma_sync(); }",
            "cuda.cu:3: .* not support nvcuda::wmma::bmma_sync",
        ),
        (
            "void elsewhere(int);\nint n = (elsewhere(1), 1);",
            r"elsewhere\(int\) is declared, but no",
        ),
    ],
)
def test_an_error_is_shown_at_the_users_line(source, words):
    with pytest.raises(BuildError, match=words):
        inline(source)


def test_what_no_kernel_uses_is_not_refused():
    inline(f"#include <cublas_v2.h>\ncublasHandle_t h;\n{PTX}{FILL}", "-DNAME=unused", "-DVALUE=3")
    assert filled("unused") == [3] * 4


def test_an_error_in_a_schema_does_not_end_the_process():
    # The stable ABI of torch 2.11 prints that error and goes on, so there the operator is missing.
    words = "nothing defines" if torch.__version__ < "2.12" else "cannot be registered"
    for _ in range(2):
        with pytest.raises(BuildError, match=words):
            inline(FILL.replace("-> ()", "-> ("), "-DNAME=bad_schema", "-DVALUE=1")


def test_two_processes_compile_unchanged_source_once(tmp_path):
    log, spy = tmp_path / "log", tmp_path / "spy.sh"
    spy.write_text(
        f'echo "$*" >> {shlex.quote(str(log))}\nexec {shlex.join(compiler.command())} "$@"\n'
    )
    source = f"int fresh_{os.urandom(8).hex()};"
    program = (
        "from opwright import emulator\n"
        f"emulator.load_inline('a', '', {source!r}, "
        "is_python_module=False, no_implicit_headers=True)"
    )
    environment = os.environ | {"CXX": shlex.join(["sh", str(spy)])}
    processes = [
        subprocess.Popen([sys.executable, "-c", program], env=environment) for _ in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    commands = log.read_text()
    assert (commands.count(" -E "), commands.count(" -c "), commands.count("_kernels.so\n")) == (
        2,
        1,
        1,
    )


SHADOWED = """
#include "first/once.h"
#include "second/once.h"
#if !__has_include("other/value.h")
#include "lib/detail/value.h"
#endif
"""


@pytest.mark.parametrize(
    "changed",
    [
        "late/lib/detail/value.h",  # the header itself
        "early/lib/detail/value.h",  # a new one, which the compiler finds first
        "own/lib/detail/value.h",
        "missing/lib/detail/value.h",
        "own/other/value.h",
        "own/second/once.h",  # g++ has skipped it, as a copy of the first
        "here/cuda_runtime.h",
    ],
)
def test_no_compiler_starts_until_something_changes(tmp_path, monkeypatch, changed):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 0))  # so that no edit shows in the usual date

    for folder in ("own/other", "early/lib", "here"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    write("late/lib/detail/value.h", "int value = 1;")
    write("own/a.cu", SHADOWED)
    for folder in ("first", "second"):
        write(f"own/{folder}/once.h", "#pragma once\n")
    flags = tuple(f"-I{tmp_path / folder}" for folder in ("missing", "early", "late"))

    def compile_it():
        with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
            return Build([Source(tmp_path / "own/a.cu", flags)], tmp_path).finish()[0], run.called

    monkeypatch.setattr(unchanged, "CLOCK_STEP", 10**12)
    first, _ = compile_it()
    assert compile_it() == (first, True)  # its files may have changed while it was compiled
    monkeypatch.setattr(unchanged, "CLOCK_STEP", 0)
    compile_it()
    for unrelated in ("own/notes.txt", "late/__pycache__/a.pyc"):
        write(unrelated, "")
    assert compile_it() == (first, False)
    write(changed, "int other = 2;")
    assert compile_it()[0].path != first.path


def test_a_header_outside_the_folder_is_noticed_and_a_full_disk_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(unchanged, "CLOCK_STEP", 0)
    (tmp_path / "csrc").mkdir()
    source = f'#include "../value.h"\nint fresh_{os.urandom(8).hex()};\n{FILL}'
    (tmp_path / "csrc/fill.cu").write_text(source)
    run = compiler.run

    def with_no_room(*arguments, **options):
        if "-c" in arguments:
            raise BuildError("fill.cu:9:1: fatal error: error writing: No space left on device")
        return run(*arguments, **options)

    def fill():
        with emulator.emulate(tmp_path / "csrc", flags=["-DNAME=outside"]):
            return filled("outside")

    (tmp_path / "value.h").write_text("#define VALUE 3")
    with mock.patch.object(compiler, "run", with_no_room), pytest.raises(BuildError, match="space"):
        fill()
    assert fill() == [3] * 4
    (tmp_path / "value.h").write_text("#define VALUE 4")
    assert fill() == [4] * 4


@pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")
def test_nvcc_finds_a_call_of_host_code_that_no_launch_makes(tmp_path):
    source = tmp_path / "a.cu"
    kernel = "#include <cstdlib>\n__global__ void k(int* x) { if (!x) *x = abs(1); }"
    source.write_text(kernel)
    Build([Source(source, on_cpu=False)], tmp_path).finish()
    source.write_text(kernel.replace("abs(1)", "rand()"))
    with pytest.raises(BuildError, match=r'a.cu:2: error: calling a __host__ function\("rand"\)'):
        Build([Source(source, on_cpu=False)], tmp_path).finish()


@pytest.mark.parametrize("how", ["load", "emulate"])
def test_a_missing_header_is_reported_before_anything_is_compiled(tmp_path, how):
    (tmp_path / "a.cpp").write_text(f"int answer();\nint fresh_{os.urandom(8).hex()} = answer();")
    (tmp_path / "b.cu").write_text("#include <absent.h>\nint answer() { return 1; }")
    refused = pytest.raises(BuildError, match="b.cu:1:.*absent.h")
    with mock.patch.object(compiler, "run", wraps=compiler.run) as run, refused:
        if how == "load":
            emulator.load("any", sorted(tmp_path.iterdir()))
        else:
            emulator.emulate(tmp_path, module="any").__enter__()
    assert run.called and not [call for call in run.call_args_list if "-c" in call.args]


def test_progress_is_shown_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    inline(f"int fresh_{os.urandom(8).hex()};")
    assert "[1/1] compiling cuda.cu" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        # This needs the macro undefined before torch's headers, which come precompiled with it.
        "#undef __CUDA_NO_HALF_OPERATORS__\n#include <torch/types.h>\n"
        "__device__ __half twice(__half x) { return x + x; }",
        'inline __device__ void unused(bool p) { asm volatile("nop;" :: "r"((int)p)); }',
        "struct Base { int n; };\nstruct Mean : Base { float scale, sum;\n"
        "  __device__ Mean(int n) : Base{n}, scale(this->n) {} };",
        "template <int N> constexpr int length(float (&)[N]) { return N; }\n"
        "__global__ void k() { float v[2], v_[2], a[2]; float b[length(a)]; }",
        "template <class T> struct Scan {};\nstruct Block { using Scan = Scan<int>; };",
    ],
)
def test_unusual_code_that_nvcc_accepts(source):
    assert Path(inline(source)).exists()

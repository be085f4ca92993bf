"""The rewriter is a parser, so it gets random programs. A seed always gives the same ones."""

import os
import random
import re
import subprocess

import pytest

from opwright.emulator import BuildError
from opwright.emulator.cuda import compiler
from opwright.emulator.cuda.rewrite import rewrite
from opwright.emulator.cuda.tokens import tokenize

SEEDS = range(40)
DECOYS = [
    "/* k<<<1, 1>>>(); __shared__ int s; */",
    '// k<<<1, 1>>>(" asm("x");\n',
    'use("k<<<1, 1>>>(); \\" __shared__ // asm(");',
    'use(R"x(k<<<1, 1>>>(); )" __global__ \n x.is_cuda())x");',
    "use('\"'); use('\\''); use(1'000'000 >> 2);",
    "use(Box<Box<Box<int>>>());",
    "use(1 << 2 < 3);",
    "use(operator<<<int>);",
    "{ int cute = 0, thrust = 0; use(cute + thrust); }",
    'asm volatile("" ::: "memory");',
]
GAPS = ["", " ", "\t", "\n", "\r\n", " /* > */ ", " // <<<\n"]
PRELUDE = """
#include "opwright/language.h"
template <typename T> struct Box { constexpr operator int() const { return 2; } };
template <typename T> void operator<<(Box<T>, Box<T>) {}
template <typename T> void use(T) {}
template <typename T> int size() { return 3; }
inline int pair(int a, int b) { return a + b; }
namespace ns { template <typename T, int N> __global__ void kernel(int) {} }
__global__ void plain(int) {}
struct Holder { static constexpr auto* kernel = plain; } holder, *pointer;
void (*table[2])(int) = {plain, plain};
auto pick(int) { return plain; }
"""


def type_name(rng, depth=0):
    return "int" if depth > 3 or rng.random() < 0.3 else f"Box<{type_name(rng, depth + 1)}>"


def callee(rng):
    number = rng.choice(
        ["4", "local", "local", "(8 > 2)", "1 << 3", "(16 >> 2)", "4 < 5", "Box<int>{}", "2 >= 1"]
    )
    template = f"ns::kernel<{type_name(rng)}, {number}>"
    others = ["plain", "::plain", "holder.kernel", "pointer->kernel", "table[1 >> 1]", "pick(1)"]
    return rng.choice([template, f"::{template}", f"(true ? {template} : plain)", *others])


def extent(rng):
    forms = ["8 >> 1", "pair(1, 2)", "dim3(1, 2)", "dim3{2, 1}", "1 < 2", "1 << 2", "3 > 2"]
    return rng.choice([*forms, f"size<{type_name(rng)}>()", "size<Box<Box<int>>>()"])


def launch(rng):
    kernel, configuration = callee(rng), f"{extent(rng)}, {extent(rng)}"
    parts = [kernel, rng.choice(["<<<", "<< <"]), configuration, rng.choice([">>>", ">> >"]), "(1)"]
    form = rng.choice(
        [
            "{};",
            "if (1 > 0) {};",
            "[&] {{ {}; }}();",
            "[=](auto) {{ [&] {{ {}; }}(); }}(1);",
            "if (0) {{}} else {};",
            "({});",
            "for (;;) {};",
            "{{ return {}; }}",
        ]
    )
    return form.format("".join(part + rng.choice(GAPS) for part in parts)), kernel, configuration


def declaration(rng, i):
    """A declaration of shared memory, and the type that each of its names must have."""
    element = rng.choice([type_name(rng), "unsigned long long", "std::pair<int, Box<int>>"])
    if rng.random() < 0.3:
        words = rng.choice(
            ["extern __shared__", "__shared__ extern", "extern __shared__ __align__(16)"]
        )
        return f"{words} {element} d{i}[];", {f"d{i}": f"{element} (&)[]"}
    sizes = ["", "[4]", "[8 >> 1][2 > 1]", "[sizeof(std::pair<int, int>)]"]
    shapes = {f"s{i}_{k}": rng.choice(sizes) for k in range(rng.randint(1, 3))}
    words = rng.choice(["__shared__", "static __shared__", "alignas(16) __shared__"])
    names = ",".join(rng.choice(GAPS) + name + shape for name, shape in shapes.items())
    return f"{words} {element} {names};", {
        n: f"{element} (&){s}" if s else f"{element}&" for n, s in shapes.items()
    }


def rewritten(text):
    return rewrite(f'# 1 "user.cu"\n{text}')[0].partition("\n")[2]


def squeezed(text):
    return "".join(token.text for token in tokenize(text))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_only_looks_like_cuda_is_left_alone(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice(DECOYS) + rng.choice(GAPS) for _ in range(12))
    assert rewritten(text) == text


@pytest.mark.parametrize("seed", SEEDS)
def test_each_launch_is_found_whole_and_no_line_moves(seed):
    rng = random.Random(seed)
    launches = [launch(rng) for _ in range(10)]
    text = "".join(f"{rng.choice(DECOYS)} {line} mark{i};" for i, (line, *_) in enumerate(launches))
    result = rewritten(f"void f() {{ {text} }}")
    for _, kernel, configuration in launches:
        assert squeezed(f"{{ {kernel}(__a...); }}") in squeezed(result)
        assert squeezed(f"configure({{}}, {configuration}))(1)") in squeezed(result)
    assert result.count("::opwright::launcher(") == len(launches)
    assert [re.findall(r"mark\d+", line) for line in result.split("\n")] == [
        re.findall(r"mark\d+", line) for line in text.split("\n")
    ]


@pytest.mark.slow
def test_random_programs_compile_and_their_shared_variables_keep_their_types():
    rng, functions = random.Random(0), []
    for i in range(60):
        shared, types = declaration(rng, i)
        checks = "".join(
            f"using T{n} = {t}; static_assert(std::is_same_v<decltype({n}), T{n}>);"
            for n, t in types.items()
        )
        body = f"{rng.choice(DECOYS)} {shared} {checks} {launch(rng)[0]}"
        functions.append(f"void f{i}() {{ constexpr int local = 2; {body} }}")
    command = [
        *compiler.command(),
        "-std=c++20",
        "-w",
        f"-I{compiler.HERE / 'include'}",
        "-xc++",
        "-",
    ]
    program = rewritten(PRELUDE + "\n".join(functions)).encode()
    result = subprocess.run([*command, "-c", "-o", os.devnull], input=program, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[:3000]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("cooperative_groups::memcpy_async(block, to, from, 4);", "memcpy_async"),
        ("using Gemm = cutlass::gemm::device::Gemm<float>;", "CUTLASS"),
        ("cublasSgemm(handle);", "cuBLAS"),
        ("curandCreateGenerator(&g, kind);", "cuRAND's host API"),
        ("kernel<<<1, 1>>(x);", "expected `>>>"),
        ("<<<1, 1>>>(x);", "expected a kernel"),
        ("__shared__ union { int a; float b; };", "name of a __shared__ variable"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(code, words):
    with pytest.raises(BuildError, match=f"^user.cu:3: .*{words}"):
        rewritten(f"void f() {{\n;\n{code}\n}}")

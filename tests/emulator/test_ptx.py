"""Inline PTX: what each instruction gives, emulated and on a GPU, and how its text is read."""

import json
import random
import re
import shutil

import by_name
import pytest
import torch
from ptx_cases import APPROXIMATE, FLOATS, HALVES, INTEGERS, MMA, WARPS, bits, packed, real

from opwright.emulator.cuda.ptx import parsing
from opwright.emulator.cuda.ptx.operands import Scope
from opwright.emulator.cuda.ptx.statement import body_of
from opwright.emulator.cuda.tokens import tokenize

DECLARED = ".reg .b32 a, b, c, d, t, u; .reg .b16 h<2>; .reg .b64 w; .reg .pred p, q;"
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64, "s32": torch.int32}
DTYPES |= {"f32": torch.float32, "tf32": torch.float32, "s8": torch.int8, "u8": torch.uint8}


def whole(text):
    inputs = "mov.b32 a, %1; mov.b32 b, %2; mov.b32 c, %3;"
    return f"{{ {DECLARED} {inputs} {text} mov.b32 %0, d; }}"


def respaced(text, dice):
    """The same PTX, with other spaces and comments."""
    gaps = ["", "", " ", "\n\t", "/* ; } */", " // {;\n"]
    text = re.sub(r"[,;{}\[\]]", lambda m: dice.choice(gaps) + m[0] + dice.choice(gaps), text)
    return text.replace("%%", "%") if dice.random() < 0.5 else text


def program(seed):
    """Return a chain of random instructions that change a, b and c, and its function."""
    dice = random.Random(seed)
    steps = [(dice.choice(list(INTEGERS)), dice.randrange(3)) for _ in range(12)]

    def function(*abc):
        abc = list(abc)
        for text, target in steps:
            abc[target] = (abc[target] ^ INTEGERS[text](*abc)) % 2**32
        return abc[0] ^ abc[1] ^ abc[2]

    text = " ".join(f"{text} xor.b32 {'abc'[i]}, {'abc'[i]}, d;" for text, i in steps)
    return respaced(f"{text} lop3.b32 d, a, b, c, 0x96;", dice), function


EXACT = INTEGERS | FLOATS | HALVES | dict(map(program, range(6)))
SCALAR = [*EXACT, *APPROXIMATE, *WARPS]


def scalar_kernel(number, text):
    text, dice = whole(text), random.Random(number)
    cuts = [0, *sorted(dice.sample(range(len(text)), 3)), len(text)]
    literals = "\n".join(json.dumps(text[a:b]) for a, b in zip(cuts, cuts[1:], strict=False))
    operands = '"=r"(((int*)out)[GID]) : "r"(in[0]), "r"(in[1]), "r"(in[2])'
    return f"KERNEL(k{number}) {{ int* in = (int*)x + 3 * GID; asm({literals} : {operands}); }}"


def words(form):
    """How many registers each lane has of a, b and c."""
    sizes = [torch.tensor(layout[1:])[:, 0].prod().item() for layout in MMA[form]]
    widths = [min(32, int(re.sub(r"\D", "", kind))) for kind in form.split(".")[2:]]
    return [size * width // 32 for size, width in zip(sizes, widths, strict=True)]


def mma_kernel(form):
    (shape, types), (a, b, c) = form.split(".", 1), words(form)
    letter, kind = ("d", "double") if "f64" in types else ("r", "int")
    lists = [range(c), range(c, c + a), range(c + a, c + a + b), range(c)]
    operands = ", ".join("{" + ", ".join(f"%{i}" for i in each) + "}" for each in lists)
    sums = ", ".join(f'"+{letter}"(r[{a + b + i}])' for i in range(c))
    inputs = ", ".join(f'"{letter}"(r[{i}])' for i in range(a + b))
    return f"""KERNEL({form.replace(".", "_")}) {{
      {kind}* r = ({kind}*)x + {a + b + c} * TID;
      asm("mma.sync.aligned.{shape}.row.col.{types} {operands};" : {sums} : {inputs});
      for (int i = 0; i < {c}; ++i) (({kind}*)out)[{c} * TID + i] = r[{a + b} + i];
    }}"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    kernels = [*map(scalar_kernel, range(len(SCALAR)), SCALAR), *map(mma_kernel, MMA)]
    path = tmp_path_factory.mktemp("ptx") / "instructions.cu"
    path.write_text("\n".join(['#include "by_name.cuh"', *kernels]))
    return path


@pytest.fixture(scope="module", params=by_name.PLACES[1:])
def run(request, source):
    return by_name.load(source, request.param)


def results(run, text, draw):
    dice = random.Random(text)
    inputs = [[draw(dice) for _ in "abc"] for _ in range(128)]
    out = run(f"k{SCALAR.index(text)}", torch.tensor(inputs, dtype=torch.uint32), 128, 4)
    return inputs, out.view(torch.uint32).tolist()


def any_word(dice):
    return dice.choice(
        [0, 1, 2**31, 2**32 - 1, *(dice.getrandbits(n) for n in (6, 14, 32, 32, 32))]
    )


@pytest.mark.slow
@pytest.mark.parametrize("text", EXACT, ids=range(len(EXACT)))
def test_an_exact_instruction(run, text):
    def a_float(dice):
        return bits(dice.choice([dice.gauss(0, 1), dice.gauss(0, 200), dice.randint(-9, 9) + 0.5]))

    def two_halves(dice):
        dtype = torch.bfloat16 if "bf16" in text else torch.float16
        return packed([dice.gauss(0, 3), dice.gauss(0, 3)], dtype)

    draw = a_float if text in FLOATS else two_halves if text in HALVES else any_word
    inputs, found = results(run, text, draw)
    assert found == [EXACT[text](*abc) % 2**32 for abc in inputs], text


@pytest.mark.slow
@pytest.mark.parametrize("text", APPROXIMATE)
def test_an_approximate_instruction(run, text):
    inputs, found = results(run, text, lambda dice: bits(dice.uniform(-3, 3)))
    expected = [APPROXIMATE[text](real(a)) for a, _, _ in inputs]
    assert list(map(real, found)) == pytest.approx(expected, rel=2**-10, abs=2**-20)


@pytest.mark.slow
@pytest.mark.parametrize("text", WARPS)
def test_an_instruction_of_a_warp(run, text):
    inputs, found = results(run, text, any_word)
    assert found[:32] == [WARPS[text]([a for a, _, _ in inputs[:32]], i) for i in range(32)]


def held(matrix, layout):
    """The values of each lane."""
    (inner, outer), *digits = layout
    index = torch.arange(32)[:, None] % 4 * inner + torch.arange(32)[:, None] // 4 * outer
    for size, stride in digits:
        index = torch.cat([index + i * stride for i in range(size)], 1)
    return matrix.t().flatten()[index]


def as_bytes(values, kind):
    if kind in DTYPES:
        return values.to(DTYPES[kind]).view(torch.uint8)
    return (values[:, ::2] & 15 | (values[:, 1::2] & 15) << 4).to(torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("form", MMA)
def test_mma_has_nvidias_layout(run, form):
    (m, n, k), kinds = map(int, re.findall(r"\d+", form)[:3]), form.split(".")[2:]
    generator, matrices = torch.Generator().manual_seed(0), []
    for shape, kind in zip([(m, k), (n, k), (m, n)], kinds, strict=True):
        lowest = {"u8": 245, "u4": 5}.get(kind, -5)
        matrices.append(torch.randint(lowest, lowest + 11, shape, generator=generator))
    registers = map(as_bytes, map(held, matrices, MMA[form]), kinds)
    a, b, c = matrices
    expected = as_bytes(held(a @ b.t() + c, MMA[form][2]), kinds[2]).view(DTYPES[kinds[2]])
    out = run(form.replace(".", "_"), torch.cat(list(registers), 1), expected.nbytes // 4)
    assert torch.equal(out.view(expected.dtype), expected.flatten())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_takes_these_kernels(source, tmp_path):
    by_name.compile_with_nvcc(source, tmp_path)


def translated(text):
    return " ".join(body_of(text, Scope(1, 3)))


@pytest.mark.parametrize("seed", range(5))
def test_spaces_and_comments_change_nothing(seed):
    dice = random.Random(seed)
    for text in map(whole, [*INTEGERS, *FLOATS, *WARPS]):
        assert translated(respaced(text, dice)) == translated(text)


@pytest.mark.parametrize("seed", range(5))
def test_damaged_text_is_refused_or_gives_balanced_code_on_one_line(seed):
    dice, outcomes = random.Random(seed), set()
    memory = "ld.v2.b32 {t, u}, [w+8]; @!p cp.async.ca.shared.global [a], [w], 4, q;"
    for _ in range(1500):
        text = dice.choice([*SCALAR[:20], *WARPS, *[memory] * 10])
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(text))
            text = (
                text[:at]
                + dice.choice(["", *'{}[]();,|!@%."\\\n-+_a0'])
                + text[at + dice.randint(0, 2) :]
            )
        try:
            code = translated(whole(text))
        except parsing.Refused:
            outcomes.add("refused")
            continue
        outcomes.add("translated")
        assert "\n" not in code and "\\" not in code, text
        parsing.split("".join(token.text for token in tokenize(code) if token.text != ","))
    assert outcomes == {"refused", "translated"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [a], {b};", "the instruction `stmatrix.sync"),
        ("add.cc.u32 d, a, b;", "the instruction `add.cc.u32`"),
        ("prmt.b32.f4e d, a, b, c;", "the instruction `prmt.b32.f4e`"),
        ("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 d, a, b, c;", "the instruction `mma"),
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 d, {a, a}, b, c;", "in place of 4"),
        ("again: bra again;", "the label `again`"),
        ("add.u32 d, a;", "with 2 operands"),
        ("add.u32 d, a, %4;", "the operand %4"),
        ("{ .reg .b32 inner; } mov.b32 d, inner;", "`inner`, which is no register"),
        ("mov.u32 d, %pm0;", "`%pm0`"),
        ("mov.b32 d, a mov.b32 d, b;", "lacks a comma or a semicolon"),
    ],
)
def test_a_refusal_names_its_cause(text, words):
    with pytest.raises(parsing.Refused, match=re.escape(words)):
        translated(whole(text))

"""What must not drift: the schemas that exported programs name, and files that are copies."""

import importlib.util
import sys

import forking
import pytest

from scripts.sources import ROOT

MYMULADD = "mymuladd(Tensor a, Tensor b, float c) -> Tensor"
RMS_NORM = [
    "rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor",
    "rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
]
# A released schema may gain a trailing argument with a default, and nothing else.
SCHEMAS = {
    "extension_cpp": [
        MYMULADD,
        "mymul(Tensor a, Tensor b) -> Tensor",
        "myadd_out(Tensor a, Tensor b, Tensor(a!) out) -> ()",
        *RMS_NORM,
        "scatter_add(Tensor src, Tensor index, SymInt size, *, bool deterministic=False) -> Tensor",
        "segment_softmax(Tensor x, Tensor offsets) -> Tensor",
        "segment_softmax_backward(Tensor grad, Tensor y, Tensor offsets) -> Tensor",
        "kv_cache_write(Tensor(a!) cache, Tensor values, Tensor slots, Tensor? scale=None) -> ()",
    ],
    "extension_triton": [
        MYMULADD,
        *RMS_NORM,
        "attention(Tensor q, Tensor k, Tensor v, bool causal=False) -> (Tensor, Tensor)",
        "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor logsumexp, "
        "Tensor mean, bool causal) -> (Tensor, Tensor, Tensor)",
    ],
    "extension_aten": [
        MYMULADD,
        "mysquare(Tensor x) -> Tensor",
        "mynormal(float mean, float std, SymInt[] size, *, Generator? generator=None, "
        "ScalarType? dtype=None, Device? device=None) -> Tensor",
        "mynormal.out(float mean, float std, SymInt[] size, *, Generator? generator=None, "
        "Tensor(a!) out) -> Tensor(a!)",
    ],
}
CHECK = """
import sys, torch, {template}
for text in sys.argv[1:]:
    released = torch._C.parse_schema("{template}::" + text)
    packet = getattr(torch.ops.{template}, released.name.split("::")[1])
    schema = getattr(packet, released.overload_name or "default")._schema
    assert schema.is_backward_compatible_with(released), (schema, released)
"""


@pytest.mark.slow
@pytest.mark.parametrize("template", SCHEMAS)
def test_released_schemas_still_hold(template):
    if template == "extension_triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    command = [sys.executable, "-c", CHECK.format(template=template), *SCHEMAS[template]]
    result = forking.run(command)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "path",
    [
        "src/{}/_checks.py",
        "src/{}/_compile_cache.py",
        "src/{}/_derivatives.py",
        "src/{}/_gpu.py",
        "src/{}/_elementwise.py",
        "src/{}/ops/rms_norm_rules.py",
    ],
)
def test_shared_files_are_identical(path):
    cpp, triton = (
        (ROOT / t / path.format(t)).read_text() for t in ("extension_cpp", "extension_triton")
    )
    assert cpp == triton
    aten = ROOT / "extension_aten" / path.format("extension_aten")
    assert not aten.exists() or aten.read_text() == cpp


def test_the_triton_template_has_the_emulators_adapter():
    copy = ROOT / "extension_triton/src/extension_triton/_interpreter.py"
    assert copy.read_text() == (ROOT / "src/opwright/emulator/triton/adapter.py").read_text()


@pytest.mark.parametrize("name", ["LICENSE", ".clang-format"])
def test_copies_of_root_files_are_identical(name):
    copies = list(ROOT.glob(f"extension_*/{name}"))
    assert len(copies) >= 2
    assert {copy.read_text() for copy in copies} == {(ROOT / name).read_text()}

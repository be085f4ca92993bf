"""A seeded part of `python -m benchmarks.mutants`: each fault once, in some kind and form."""

import random
import tomllib
from pathlib import Path

import pytest

from benchmarks.mutants import planted, projects, sources
from benchmarks.mutants.faults import FAULTS
from benchmarks.mutants.forms import FORMS

pytestmark = pytest.mark.slow

CASES = list(planted.everything())
RNG = random.Random(0)
PLANTED = [RNG.choice([case for case in CASES if case.fault == fault]) for fault in FAULTS]
PLANTED.append(planted.Planted("index", "function", "a gradient drops a tail"))
ORIGINALS = [RNG.choice([c for c in CASES if not c.fault and c.form == form]) for form in FORMS]
EDITS = list(sources.everything())


@pytest.mark.parametrize("case", ORIGINALS + PLANTED, ids=str)
def test_a_planted_fault_fails_and_an_original_passes(case):
    assert bool(planted.by_audit(case)) == bool(case.fault)


@pytest.mark.parametrize(
    ("file", "rule", "check"),
    [
        ("csrc/cuda/scatter_add.cu", "32 bits for 64", "large_offsets"),
        ("src/extension_cpp/ops/mymul.py", "term of a gradient dropped", "forward_ad"),
    ],
)
def test_an_edit_of_a_template_fails(file, rule, check):
    mutant = [edit for edit in EDITS if (edit.file, edit.rule) == (file, rule)][-1]
    assert projects.judge(mutant)["audit"] == check


def test_each_harmless_edit_is_still_made():
    harmless = tomllib.loads(Path(sources.__file__).with_name("harmless.toml").read_text())
    listed = {(file, line) for file, lines in harmless.items() for line in lines}
    assert listed and listed <= {(edit.file, edit.new) for edit in EDITS}

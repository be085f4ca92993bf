"""Each kind of fault is caught by the right check, from one plain float32 sample."""

import pytest
import torch
from audit_broken import BROKEN
from audit_pairs import PAIRS

from opwright import audit
from opwright.auditing.checks import CHECKS


def assert_caught(finding):
    """A check that crashes fails too, but has found nothing."""
    assert finding.outcome == "failed", finding
    assert "the check itself stopped" not in finding.message


@pytest.mark.parametrize("name", BROKEN)
def test_fault_is_caught(name):
    check, op, sample, reference = BROKEN[name]
    report = audit(op, [sample], reference, only=check)
    assert not report.ok, report
    (failure,) = report.failures
    assert failure.check == check
    assert_caught(failure)
    assert all([failure.message, failure.hint, failure.input, failure.expected, failure.actual])


@pytest.mark.parametrize(
    "name",
    [
        "ignores strides",
        "leaves the tail zero",
        "wrong past a thread grain",
        "reads bfloat16 as float16",
        "backward is off by a percent",
        "backward is wrong, with no float64",
        "slope from setup_context",
    ],
)
def test_fault_is_caught_with_a_reference_too(name):
    check, op, sample, _ = BROKEN[name]
    assert_caught(audit(op, [sample], torch.sin, only=check)[check])


@pytest.mark.parametrize("name", ["input kept on ctx", "slope from setup_context"])
def test_a_whole_audit_blames_only_the_fault(name):
    check, op, sample, _ = BROKEN[name]
    report = audit(op, [sample], torch.sin, ignore="forward_ad")
    assert {failure.check for failure in report.failures} <= {check, "double_backward"}
    for finding in (report[check], *report.failures):
        assert_caught(finding)


@pytest.mark.parametrize("name", PAIRS)
def test_a_hard_fault_is_caught_and_its_repair_passes(name):
    check, faulty, sound, sample, reference = PAIRS[name]
    report = audit(faulty, [sample], reference, only=check)
    assert [failure.check for failure in report.failures] == [check], report
    assert_caught(report[check])
    assert audit(sound, [sample], reference, only=check).outcomes[check] == "passed"


def test_the_smallest_failing_input_is_shown():
    _, op, sample, _ = BROKEN["leaves the tail out of a sum"]
    report = audit(op, [sample], lambda x: x.sum(1), only="sizes")
    assert report["sizes"].input.startswith("x=float32[1, 1] ")


def test_inductor_finds_a_fake_with_wrong_strides():
    _, op, sample, _ = BROKEN["fake has wrong strides"]
    finding = audit(op, [sample], only=(), inductor=True)["inductor"]
    assert_caught(finding)
    assert "strides (1, 4)" in finding.input


def test_every_check_has_a_broken_operator():
    # dtype_float32 shares its code with the other dtypes, and Inductor has the test above.
    elsewhere = {"dtype_float32", "inductor", "kernel_fault", "large_offsets"}  # test_emulated.py
    elsewhere |= {"configs", "shared_memory"}  # also there
    elsewhere |= {"other_arguments", "backward_fake"}  # test_further_inputs.py
    caught = {case.check for case in BROKEN.values()} | {case.check for case in PAIRS.values()}
    assert CHECKS.keys() - caught == elsewhere

"""`opwright.audit`."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.auditing.caveats import tell_pytest
from opwright.auditing.options import Emulate, Names, Waivers
from opwright.auditing.report import Report
from opwright.auditing.session import Session


def audit(
    op: Any,
    samples: Iterable[Any] | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    require: Names = (),
    ignore: Names = (),
    only: Names | None = None,
    inductor: bool = False,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    purpose: str | None = None,
    eager_only: bool = False,
    no_grad: Names = (),
    keep_dtype: Names = (),
    mutates: Names | None = None,
    emulate: Emulate = False,
    waive: Waivers = (),
) -> Report:
    """Find bugs in an operator that `torch.library.opcheck` does not report.

    :param op: A `custom_op`, a `triton_op`, an overload such as `torch.ops.aten.sin.default`, a
        function, an `autograd.Function` or a module.
    :param samples: A list of argument tuples. A tuple may end with a dict of keyword arguments.
        One plain sample is enough: other layouts, sizes, dtypes and values are derived from it.
        In place of a tuple, or of the list, give a function that makes one for given sizes.
    :param reference: A function of the same arguments that gives the right result.
    :param require: Checks that must pass: if unsupported, not run or passed in part, they fail.
    :param ignore: Checks whose failure is shown, but accepted.
    :param only: Run just these checks. The report lists the others as not run.
    :param inductor: Also compile with Inductor, which is slow.
    :param seed: Seeds the derived inputs, and a random operator.
    :param rtol: Raises the relative tolerance on values to at least this.
    :param atol: Raises the absolute tolerance on values to at least this.
    :param purpose: `"inference"` leaves out every derivative, and `"training"` all but the first
        one in reverse mode.
    :param eager_only: The operator need not work under `torch.compile` or `torch.export`, so leave
        out the checks of those and of fake kernels.
    :param no_grad: Arguments that have no gradient, by name.
    :param keep_dtype: Arguments whose dtype does not follow the data's, by name.
    :param mutates: For a function, the arguments that it may write. By default they are observed.
    :param emulate: Run GPU kernels in the emulator: True for Triton, the folder of the sources for
        CUDA, or a dict of the arguments of `opwright.emulator.emulate`.
    :param waive: Faults that the emulator may find, but that are only noted. Each is a kind and a
        line, such as `("out_of_bounds", "scan.cu:41")`.
    :raises TypeError: If `op` cannot be called, or `samples` is no list of tuples.
    :raises ValueError: If there is no sample, one is too large, the operator or the reference
        refuses one, or an option names no check or argument.
    """
    report = Session(**locals()).report()
    if report.ok:
        tell_pytest(report.operator, report.findings)
    return report

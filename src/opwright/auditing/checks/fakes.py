"""Does the fake kernel describe the real one, and keep sizes symbolic?"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opwright import internals
from opwright.auditing.calls import Call, dtype_name
from opwright.auditing.checks.declaring import check
from opwright.auditing.inputs.layouts import contiguous
from opwright.auditing.inputs.resizing import resized, resized_but_for
from opwright.auditing.inputs.roles import extents, integers, named_as_a_size
from opwright.auditing.inputs.survey import Survey
from opwright.auditing.trial import Trial
from opwright.auditing.verdicts import Failed, Inapplicable, Mismatch, NotRun, Refused, Unsupported
from opwright.internals import pytree


@check(
    "fake",
    "Allocate in the fake kernel (register_fake) exactly as in the real one. empty_like keeps "
    "a transposed input's strides, and new_empty is contiguous. For a size that depends on "
    "the data use torch.library.get_ctx().new_dynamic_size().",
    about_values=False,
    traces=True,
)
def fake(trial: Trial) -> str:
    if not trial.target.op:

        def forms() -> list[Call]:
            return [run.call for run in trial.inputs.forms[1:]] + [*trial.inputs.others]

        return of_inner_operators(trial, "it", trial.subject.run, forms)
    runs = {run.call: run for run in trial.inputs.forms}
    if trial.fake.exists:
        runs |= {variant.call: variant.first for variant in trial.inputs.variants}
    # PyTorch does not hold its own operators to their fake strides.
    strides = not (trial.target.builtin or trial.target.composite)

    def probe(call: Call) -> None:
        real = pytree.tree_leaves((runs.get(call) or trial.subject.record(call)).result)
        if mismatch := _difference(real, trial.fake.trace(call), strides):
            raise Failed("the fake kernel's output is not like the real one's", call, mismatch)

    count = trial.search(runs, probe, shrink=True)
    count += trial.search(trial.inputs.others, probe, optional=True)
    return f"describes the real output for {count} inputs"


def of_inner_operators(
    trial: Trial, who: str, run: Callable[[Call], object], forms: Callable[[], list[Call]]
) -> str:
    """Check the fake of each custom operator that `run` calls, in these forms and other sizes."""
    names: dict[str, None] = {}

    def probe(call: Call) -> None:
        seen: list[tuple[Any, ...]] = []
        try:
            with internals.Onlooker(lambda *called: seen.append(called)):
                run(call)
        except Unsupported as refusal:  # Other checks report that.
            raise NotRun(refusal.message) from None
        for op, args, kwargs, result in seen:
            if op is not trial.target.op:
                names[op.name()] = None
                traced = trial.fake.trace_other(op, args, kwargs, call)
                if mismatch := _difference(pytree.tree_leaves(result), traced, strides=True):
                    message = f"the fake kernel of {op.name()} does not describe its real output"
                    raise Failed(message, call, mismatch)

    count = trial.search(trial.samples, probe)
    if not names:
        raise Inapplicable(f"{who} calls no custom operator")
    sizes = trial.inputs.small + [variant for variant in trial.inputs.large if variant.is_cheap]
    count += trial.search(forms() + [variant.call for variant in sizes], probe, optional=True)
    return f"the fakes of {', '.join(names)} describe the real outputs for {count} inputs"


def _difference(real: list[Any], traced: list[Any], strides: bool) -> Mismatch | None:
    if len(real) != len(traced):
        return Mismatch(f"{len(real)} outputs, as from the real kernel", f"{len(traced)} outputs")
    for position, (a, b) in enumerate(zip(real, traced, strict=True)):
        name = "output" if len(real) == 1 else f"output[{position}]"
        facts: list[tuple[str, Any, Any]] = []
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            facts += [("dtype", dtype_name(a.dtype), dtype_name(b.dtype))]
            facts += [("device", a.device.type, b.device.type)]
            # A size that depends on the data is a symbol, and stands for any number.
            known = [isinstance(size, int) for size in b.shape]
            if a.ndim != b.ndim or any(
                known[d] and a.shape[d] != b.shape[d] for d in range(a.ndim)
            ):
                facts += [("shape", list(a.shape), str(list(b.shape)))]
            elif strides and a.numel() and a.layout == torch.strided:
                pairs = zip(a.shape, a.stride(), b.stride(), strict=True)
                if any(size > 1 and isinstance(y, int) and x != y for size, x, y in pairs):
                    facts += [("strides", a.stride(), str(b.stride()))]
        elif strides and isinstance(a, Tensor) != isinstance(b, Tensor):
            facts += [("type", type(a).__name__, type(b).__name__)]
        elif strides and type(a) is type(b) is int:
            facts += [("value", a, b)]
        for what, expected, actual in facts:
            if expected != actual:
                wanted = f"{name} with {what} {expected}, as from the real kernel"
                return Mismatch(wanted, f"{what} {actual}")
    return None


@check(
    "dynamic_shapes",
    "Keep sizes symbolic: x.shape[0] rather than len(x) or int(...), SymInt rather than int "
    "in the schema, and sym_sizes() rather than sizes() in a C++ Meta kernel.",
    follows=(fake,),
    about_values=False,
    operators_only=True,
    traces=True,
)
def dynamic_shapes(trial: Trial) -> str:
    surveys = {survey.sample: survey for survey in trial.inputs.surveys}
    trial.search(surveys, lambda call: _stays_symbolic(trial, surveys[call]))
    return "one graph serves every size"


def _stays_symbolic(trial: Trial, survey: Survey) -> None:
    call = survey.sample
    size_arguments = _size_arguments(trial, survey)

    # Only a size that both kernels let vary can be wrongly fixed.
    variants = [v.call for v in survey.small if not trial.fake.exists or trial.fake.takes(v.call)]
    variable = {
        old
        for variant in variants
        for i, t in call.tensors.items()
        for old, new in zip(t.shape, variant.values[i].shape, strict=False)
        if new not in (old, 1) and old > 1
    }
    if not variable and not size_arguments:
        raise NotRun("the operator takes the samples at no other size")

    mode = internals.fake_mode()
    env: Any = mode.shape_env
    symbols: dict[int, Any] = {}
    values: dict[int, Any] = {}
    for i, t in contiguous(call).tensors.items():
        values[i] = internals.symbolic_tensor(mode, t, variable)
        symbols |= {n: s for n, s in zip(t.shape, values[i].shape, strict=True) if n in variable}
    numels = {call.values[i].numel(): t.numel() for i, t in values.items()}
    for i in size_arguments:
        value = call.values[i]
        if value not in symbols and value not in numels:
            symbols[value] = internals.symbolic_int(env, f"argument{i}", value)
        values[i] = symbols.get(value, numels.get(value))
    args, kwargs = trial.subject.prepare(call).swap(values).arguments()
    with trial.subject.trying("tracing with symbolic sizes", call), mode:
        trial.target.function(*args, **kwargs)

    # A guard such as size % 8 == 0, or size <= 1024, still lets one graph serve many sizes.
    hints = {internals.symbol_of(s): size for size, s in symbols.items() if not isinstance(s, int)}
    fixed = [size for symbol, size in hints.items() if env.simplify(symbol).is_number]
    for guard in env.guards:
        equation = guard.expr
        if equation.is_Equality and equation.free_symbols <= hints.keys():
            scaled = ({symbol: k * size for symbol, size in hints.items()} for k in (2, 3, 16))
            if not any(map(equation.subs, scaled)) and not _relates(equation, hints, survey):
                fixed += [hints[symbol] for symbol in equation.free_symbols]
    if fixed:
        sizes = " and ".join(map(str, sorted(set(fixed))))
        raise Failed(
            "the fake kernel specialises a size, so torch.compile makes a graph for each size, "
            "and torch.export cannot keep it dynamic",
            call,
            Mismatch("sizes that stay symbolic", f"a guard that fixes {sizes}"),
        )


def _relates(equation: Any, hints: dict[Any, int], survey: Survey) -> bool:
    """Whether a guard also holds at other sizes that the kernel takes, as `a == b + 1` may."""
    for variant in survey.small:
        pairs = ((t, variant.call.values[i]) for i, t in survey.sample.tensors.items())
        sizes = {old: new for a, b in pairs for old, new in zip(a.shape, b.shape, strict=False)}
        values = {
            symbol: sizes.get(hints[symbol], hints[symbol]) for symbol in equation.free_symbols
        }
        if all(new != hints[symbol] for symbol, new in values.items()) and equation.subs(values):
            return True
    return False


def _size_arguments(trial: Trial, survey: Survey) -> list[int]:
    """Return the `SymInt` arguments that act as sizes, and fail on a size that is an `int`."""
    call, schema, found = survey.sample, str(trial.target.schema), []
    for i, value in integers(call).items():
        name = call.slots[i].argument
        sets_a_size, tied = _sets_a_size(trial, call, i), _is_tied(trial, call, i)
        if value < 2 or not (sets_a_size or tied):
            continue
        # `real_type` prints SymInt as int in some releases, so read the schema's own text.
        if re.search(rf"SymInt\S* {re.escape(name)}\b", schema):
            found.append(i)
        elif tied or named_as_a_size(call, i):
            raise Failed(
                f"{name} is a size, but the schema types it as int, so each value recompiles",
                call,
                Mismatch(f"SymInt for {name}", schema),
            )
        else:
            trial.note(
                f"If {name} varies from call to call, type it SymInt, or each value recompiles"
            )
    return found


def _sets_a_size(trial: Trial, call: Call, i: int) -> bool:
    """Ask the fake, since the kernel may not be safe with another value."""
    value = call.values[i]
    for other in (value + 1, value - 1):
        try:
            results = [trial.fake.trace(c) for c in (call, call.swap({i: other}))]
        except Refused:
            continue
        before, after = (
            [n for t in result if isinstance(t, Tensor) for n in t.shape if isinstance(n, int)]
            for result in results
        )
        return (value, other) in zip(before, after, strict=False)
    return False


def _is_tied(trial: Trial, call: Call, i: int) -> bool:
    """Whether the operator takes a larger tensor only if the integer grows with it."""
    value = call.values[i]
    if value not in extents(call.swap(dict.fromkeys(integers(call), 0))):
        return False

    def takes(other: Call) -> bool:
        return trial.inputs.is_valid(other) and trial.subject.accepts(other)

    for size in {n for t in call.operands.values() for n in t.shape if n > 1}:
        grown = list(resized(call, {size: 2 * size}, trial.subject.seed))
        if len(grown) > 1 and grown[0].values[i] != value:
            staying = resized_but_for(call, {size: 2 * size}, trial.subject.seed, i)
            if staying and takes(grown[0]):
                return not takes(staying)
    return False

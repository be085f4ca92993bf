"""Does the fake kernel describe the real one, and keep sizes symbolic?"""

import re
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree

from opwright.auditing.calls import Call, dtype_name
from opwright.auditing.checks.contracts import forms
from opwright.auditing.layouts import contiguous
from opwright.auditing.resizing import integers
from opwright.auditing.subject import Subject
from opwright.auditing.survey import Survey
from opwright.auditing.verdicts import Failed, Mismatch, NotRun, Unsupported, refusal

_NAME_OF_A_SIZE = re.compile(
    r"(\w+_)?(n|m|size|sizes|shape|len|length|numel|count|rows|cols|columns|height|width)"
)


def _results(subject: Subject, live: Call) -> list[Any]:
    args, kwargs = subject.prepare(live).arguments()
    return pytree.tree_leaves(subject.op(*args, **kwargs))


def fake(subject: Subject) -> str:
    compared = 0

    def compare(call: Call) -> None:
        nonlocal compared
        subject.announce(call)
        try:
            real = _results(subject, call.copy())
        except Exception:
            return
        with refusal("the fake kernel", call):
            traced = subject.trace(call)
        # PyTorch does not hold its own operators to their fake strides.
        if mismatch := _difference(real, traced, not (subject.builtin or subject.composite)):
            raise Failed("the fake kernel's output is not like the real one's", call, mismatch)
        compared += 1

    def probe(base: Call) -> None:
        compare(base)
        refused = None
        for call in forms(subject, base)[1:]:
            try:
                compare(call)
            except Unsupported as verdict:
                refused = refused or verdict
        if refused:
            raise refused

    others = [variant.call for survey in subject.surveys for variant in survey.grow()]
    subject.search(
        subject.samples + others * subject.has_fake,
        lambda call: compare(call) if call in others else probe(call),
    )
    return f"describes the real output for {compared} inputs"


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


def dynamic_shapes(subject: Subject) -> str:
    surveys = {survey.sample: survey for survey in subject.surveys}

    def probe(call: Call) -> None:
        if call in surveys:
            _stays_symbolic(subject, surveys[call])

    subject.search(subject.samples, probe)
    return "one graph serves every size"


def _stays_symbolic(subject: Subject, survey: Survey) -> None:
    call = survey.sample
    size_arguments = _size_arguments(subject, survey)
    for i in size_arguments:
        if not _takes_symint(subject, call.slots[i].name):
            name = call.slots[i].name.partition("[")[0]
            raise Failed(
                f"{name} is a size, but the schema types it as int, so each value recompiles",
                call,
                Mismatch(f"SymInt for {name}", str(subject.op._schema)),
            )

    # Only a size that both kernels let vary can be wrongly fixed.
    variants = [v for v in survey.variants if not subject.has_fake or subject.traces(v.call)]
    variable = {
        size
        for size in survey.sizes
        if any(variant.sizes.get(size, size) not in (size, 1) for variant in variants)
    }
    if not variable and not size_arguments:
        raise NotRun("the operator takes the samples at no other size")

    env = ShapeEnv()
    mode = FakeTensorMode(shape_env=env)
    symbols: dict[int, Any] = {}
    changes: dict[int, Any] = {}
    for i, t in contiguous(call).tensors.items():
        kinds = [DimDynamic.DUCK if size in variable else DimDynamic.STATIC for size in t.shape]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        changes[i] = mode.from_tensor(t, symbolic_context=context)
        symbols |= {n: s for n, s in zip(t.shape, changes[i].shape, strict=True) if n in variable}
    numels = {call.values[i].numel(): t.numel() for i, t in changes.items()}
    for i, value in integers(call).items():
        if not _takes_symint(subject, call.slots[i].name):
            continue
        if i in size_arguments and value not in symbols and value not in numels:
            source = ConstantSource(f"argument{i}")
            symbol = env.create_symbol(value, source, DimDynamic.DYNAMIC)
            symbols[value] = env.create_symintnode(symbol, hint=value)
        if i in size_arguments:
            changes[i] = symbols.get(value, numels.get(value))
    with refusal("tracing with symbolic sizes", call), mode:
        _results(subject, call.swap(changes))

    # A guard such as size % 8 == 0, or size <= 1024, still lets one graph serve many sizes.
    hints = {s.node._expr: size for size, s in symbols.items() if not isinstance(s, int)}
    fixed = [size for symbol, size in hints.items() if env.simplify(symbol).is_number]
    for guard in env.guards:
        equation = guard.expr
        if equation.is_Equality and equation.free_symbols <= hints.keys():
            scaled = ({symbol: k * size for symbol, size in hints.items()} for k in (2, 3, 16))
            if not any(equation.subs(values) for values in scaled):
                fixed += [hints[symbol] for symbol in equation.free_symbols]
    if fixed:
        sizes = " and ".join(map(str, sorted(set(fixed))))
        raise Failed(
            "the fake kernel specialises a size, so torch.compile makes a graph for each size, "
            "and torch.export cannot keep it dynamic",
            call,
            Mismatch("sizes that stay symbolic", f"a guard that fixes {sizes}"),
        )


def _takes_symint(subject: Subject, name: str) -> bool:
    """`real_type` prints SymInt as int in some releases, so read the schema's own text."""
    name = re.escape(name.partition("[")[0])
    return bool(re.search(rf"SymInt\S* {name}\b", str(subject.op._schema)))


def _size_arguments(subject: Subject, survey: Survey) -> list[int]:
    """Return the integer arguments that a caller would compute from a tensor's shape."""
    call = survey.sample
    extents = {n for t in call.tensors.values() for n in (*t.shape, t.numel())}
    before = [t.shape for t in subject.run(call).values()]
    found = []
    for i, value in integers(call).items():
        named = _NAME_OF_A_SIZE.fullmatch(call.slots[i].name.partition("[")[0])
        if value < 2 or not (named or value in extents):
            continue
        followers = [v.call for v in survey.variants if v.call.values[i] != value]
        # Smaller is safe even for a kernel that checks nothing.
        changed = call.swap({i: value - 1})
        try:
            after = [t.shape for t in subject.run(changed).values()]
        except Exception:
            if followers:  # It is accepted only together with a tensor's size.
                found.append(i)
            continue
        sizes = zip(sum(map(tuple, before), ()), sum(map(tuple, after), ()), strict=False)
        if (value, value - 1) in sizes:
            found.append(i)
    return found

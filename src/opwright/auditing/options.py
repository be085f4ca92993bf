"""The caller's options, checked and in one form."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opwright.auditing.checks import CHECKS, PURPOSES
from opwright.emulator import waiving

Waivers = Iterable[tuple[str, str]]
Names = str | Iterable[str]
Emulate = bool | str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `audit`, which describes them."""

    require: Names = ()
    ignore: Names = ()
    only: Names | None = None
    inductor: bool = False
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    purpose: str | None = None
    eager_only: bool = False
    no_grad: Names = ()
    keep_dtype: Names = ()
    mutates: Names | None = None
    emulate: Emulate = False
    waive: Waivers = ()

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1, but got {self.seed!r}")
        for option in ("rtol", "atol"):
            value = getattr(self, option)
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{option} must be a number, 0 or more, but got {value!r}")
        if self.purpose is not None and self.purpose not in PURPOSES:
            choices = " or ".join(map(repr, PURPOSES))
            raise ValueError(f"purpose must be {choices}, but got {self.purpose!r}")
        for option in ("require", "ignore", "only", "no_grad", "keep_dtype", "mutates"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, as_names(option, value))
        for option in ("require", "ignore", "only"):
            check_known(option, getattr(self, option) or (), CHECKS, "check")
        self.emulator()
        pairs = list(self.waive)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError(f"waive must be a list of pairs (kind, line), but got {self.waive!r}")
        object.__setattr__(self, "waive", [waiving.checked(*pair) for pair in pairs])

    def left_out(self, name: str) -> str:
        """Return why a check is not selected, or "" if it is."""
        check = CHECKS[name]
        if name in self.require or (check.on_request and self.inductor):
            return ""
        if self.only is not None and name not in self.only:
            return "not selected" if not check.on_request else "slow: ask with inductor=True"
        if self.eager_only and check.traces:
            return "the operator is for eager mode only"
        if self.purpose and PURPOSES.index(self.purpose) < check.level:
            return f"the operator is for {self.purpose}"
        return "slow: ask with inductor=True" if check.on_request and self.only is None else ""

    def emulator(self) -> dict[str, Any] | None:
        """Return the arguments for `emulate`, or None if it was not asked for."""
        if isinstance(self.emulate, bool):
            return {} if self.emulate else None
        if isinstance(self.emulate, str | os.PathLike):
            arguments: dict[str, Any] = {"csrc": self.emulate}
        elif isinstance(self.emulate, Mapping):
            arguments = dict(self.emulate)
        else:
            raise TypeError(
                "emulate must be True, the folder of the CUDA sources, or a dict of the arguments "
                f"of opwright.emulator.emulate, but got {self.emulate!r}"
            )
        known = ("csrc", "reverse", "flags", "namespaces", "module")
        check_known("emulate", arguments, known, "argument")
        if arguments.get("csrc") is not None and not Path(arguments["csrc"]).is_dir():
            raise ValueError(f"emulate names no folder: {os.fspath(arguments['csrc'])}")
        return arguments


def as_names(option: str, names: Names) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"{option} must be a name or a list of names, but got {names!r}")
    return frozenset([names] if isinstance(names, str) else names)


def check_known(option: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    if unknown := sorted(repr(name) for name in names if name not in known):
        raise ValueError(
            f"{option} names no {noun}: {', '.join(unknown)}. The {noun}s are {', '.join(known)}"
        )

"""What the emulator raises."""

import re
from typing import Any, Literal

from opwright.emulator import pictures
from opwright.emulator.touches import Touch

Kind = Literal[
    "race",
    "out_of_bounds",
    "misaligned",
    "uninitialized",
    "barrier",
    "launch",
    "wrong_device",
    "undefined",
    "compile",
]


class KernelFault(RuntimeError):
    """A launch did something that is wrong on a GPU. The next launch is not affected.

    The message names the kernel, the source lines, and the blocks and threads involved.
    """

    def __init__(
        self, kind: Kind, kernel: str, detail: str, touches: tuple[Touch, ...] = ()
    ) -> None:
        super().__init__(f"{kind} in {f'kernel {kernel}' if kernel else 'host code'}: {detail}")
        self.kind, self.kernel, self.detail, self._touches = kind, kernel, detail, touches

    def picture(self) -> pictures.Picture:
        """Draw the two accesses of a race, or an overrun beside its tensor or array."""
        if not self._touches or self.kind not in ("race", "out_of_bounds"):
            raise ValueError("only a race and an overrun of a known tensor or array can be drawn")
        return pictures.of_fault(f"{self.kind} in kernel {self.kernel}", self._touches)

    @property
    def lines(self) -> set[str]:
        """The places in the source that the message names, such as `scan.cu:41`."""
        shown = re.findall(r"^    (?:called from )?(.+?:\d+): ", self.detail, re.MULTILINE)
        return set(shown or re.findall(r"(?: at |from |^)(\S[^,]*?:\d+)\b", self.detail))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.kernel, self.detail, self._touches)


class StreamWarning(RuntimeWarning):
    """A launch, a copy or a memset used another stream than PyTorch's current one."""


class BuildError(RuntimeError):
    """The source has an error, or uses a feature that is not emulated."""

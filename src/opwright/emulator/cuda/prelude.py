"""Precompiles torch's headers, which would take nearly all the time of a build.

A source that reads one of torch's large headers gets it first, from a file that all such sources
share. Only g++ can use that with preprocessed text. If a flag's macro would change the header,
g++ notices and reads it as text. If the source does not compile that way, units.py does without.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opwright.emulator.cuda import cache, compiler
from opwright.emulator.cuda.flags import for_compiling
from opwright.emulator.cuda.functions import DEVICE, HOST
from opwright.emulator.faults import BuildError

# Each includes those after it.
_LARGE = ["torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h"]
_CHANGES_THEM = re.compile(r"-[DU](__CUDA_NO_|USE_CUDA|NDEBUG|TORCH_API_INCLUDE_EXTENSION_H)")


@dataclass(frozen=True)
class Prelude:
    text: str
    options: tuple[str, ...]  # g++ wants the same ones wherever it is used
    macros: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return compiler.product("prelude", (self, compiler.our_headers()))

    @property
    def flags(self) -> list[str]:
        """Those with which the preprocessor uses it."""
        header = str(self.folder / "prelude.h")
        # Files are named from the project's root, and not from the current folder.
        return [*self.options, "-fno-working-directory", "-fpch-preprocess", "-include", header]

    def make(self) -> None:
        def precompile(folder: Path) -> None:
            folder.mkdir()
            (header := folder / "prelude.h").write_text(self.text)
            compiler.run(*self.macros, *self.options, "-xc++-header", header, "-o", f"{header}.gch")

        cache.get(self.folder, precompile)


def find(
    source: Path, first: str, ours: Sequence[str], flags: Sequence[str], is_cuda: bool
) -> Prelude | None:
    """Our own flags and the header `first` come before the user's `flags`."""
    if compiler.is_clang():
        return None
    stubs = cache.folder_of("stubs", dict.fromkeys(_LARGE, ""))
    try:
        read = compiler.run("-isystem", stubs, *ours, *flags, "-M", "-xc++", source)
    except BuildError:
        return None
    if not (large := [name for name in _LARGE if f"{stubs.name}/{name}" in read]):
        return None
    lines = [
        f"#define {HOST}",
        f"#define {DEVICE}",
        f"#include <{first}>",
        f"#include <{large[0]}>",
    ]
    lines += [f"#undef {HOST}", f"#undef {DEVICE}", ""]
    # With the last two, the headers are what they are without the other options.
    options = (*for_compiling(is_cuda, is_clang=False), "-U__SANITIZE_THREAD__", "-U__OPTIMIZE__")
    macros = (*ours, *dict.fromkeys(filter(_CHANGES_THEM.match, flags)))
    return Prelude("\n".join(lines), options, macros)

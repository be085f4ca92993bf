"""Gives an example's files another stem."""

import re
from dataclasses import dataclass
from pathlib import Path

# A word, with the `a.b.` or `a::b::` before it. `).word` has the qualifier `).`.
_WORD = re.compile(r"(?P<qualifier>(?:(?:\w+|[)\]])(?:\.|::))*)(?P<word>\w+)")


@dataclass
class Renaming:
    """Renames `stem` to `name` in the files of one example of the template `package`."""

    stem: str
    name: str
    package: str

    def _ours(self, qualifier: str) -> bool:
        """`ops.rms_norm` is ours, but `F.rms_norm` is PyTorch's."""
        last = re.split(r"\.|::", qualifier)[-2:][0]
        return last in ("", "ops", "_ops", "kernels", self.package)

    def word(self, word: str) -> str:
        """`check_rms_norm`, `kRmsNorm` and `RMS_NORM_TILE` all hold the stem `rms_norm`."""
        if self.name == self.stem:
            return word
        camel = rf"(?=[A-Z])(?i:{self.stem.replace('_', '')})(?![a-z])"
        whole = rf"(?<![^\W_])(?:({self.stem})|({self.stem.upper()}))(?![^\W_])"

        def spelt(match: re.Match[str]) -> str:
            if match[1] or match[2]:
                return self.name if match[1] else self.name.upper()
            return self.name.title().replace("_", "")

        return re.sub(f"{whole}|{camel}", spelt, word)

    def path(self, path: Path) -> Path:
        return path.with_stem(self.word(path.stem))

    def text(self, text: bytes) -> bytes:
        def renamed(match: re.Match[str]) -> str:
            qualifier, word = match["qualifier"], match["word"]
            parts = re.split(r"(\.|::)", qualifier + word)
            for i in range(0, len(parts), 2):
                if self._ours("".join(parts[:i])):
                    parts[i] = self.word(parts[i])
            return "".join(parts)

        return _WORD.sub(renamed, text.decode()).encode()

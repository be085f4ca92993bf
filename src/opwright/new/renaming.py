"""Gives an example's files another stem."""

import re
from pathlib import Path

from opwright.new import sources
from opwright.new.project import CPP, Files

# A word, with the `a.b.` or `a::b::` before it. `).word` has the qualifier `).`.
_WORD = re.compile(r"(?P<qualifier>(?:(?:\w+|[)\]])(?:\.|::))*)(?P<word>\w+)")


class Renaming:
    """Renames `stem` to `name` in the files of one example of the template `package`."""

    def __init__(self, example: Files, stem: str, name: str, package: str) -> None:
        self.stem, self.name, self.package = stem, name, package
        # `F.scaled_dot_product_attention` is PyTorch's, so the word is also where it stands alone.
        self.foreign = {
            match["word"]
            for text in example.values()
            for match in _WORD.finditer(text.decode())
            if not self._ours(match["qualifier"])
        } - {stem}
        # Two headers that define one inline function leave the linker to pick either for both
        # operators, so an edit of the copy would be lost, or would change the original.
        self.shared = {
            word
            for path, text in example.items()
            if path.suffix in (".h", ".cuh") and name != stem
            for word in sources.definitions(path, text)
            if self.word(word) == word
        }

    def _ours(self, qualifier: str) -> bool:
        last = re.split(r"\.|::", qualifier)[-2:][0]
        return last in ("", "ops", "_ops", "kernels", self.package)

    def word(self, word: str) -> str:
        """`check_rms_norm`, `kRmsNorm` and `RMS_NORM_TILE` all hold the stem `rms_norm`."""
        if word in self.foreign or self.name == self.stem:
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

    def text(self, path: Path, text: bytes) -> bytes:
        def renamed(match: re.Match[str]) -> str:
            qualifier, word = match["qualifier"], match["word"]
            parts = re.split(r"(\.|::)", qualifier + word)
            for i in range(0, len(parts), 2):
                if self._ours("".join(parts[:i])):
                    parts[i] = self.word(parts[i])
            return "".join(parts)

        def prefixed(match: re.Match[str]) -> str:
            return f"{self.name}_{match[0]}" if match[0] in self.shared else match[0]

        result = _WORD.sub(renamed, text.decode())
        if path.suffix in CPP:
            result = re.sub(rf"{sources.CPP_PROSE}|(?<![\w.:])\w+", prefixed, result)
        return result.encode()

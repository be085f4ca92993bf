"""Splits C++ into tokens, and collects edits that leave every line where it is."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
    (?P<skip> ^[ \t]*\#[^\n]* | //(?:\\\r?\n|[^\n])* | /\*.*?\*/ )
    | (?:u8|[uUL])?R"(?P<delimiter>[^(\s]*)\(.*?\)(?P=delimiter)"
    | (?:u8|[uUL])?(?: "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
    | [\w$]+ | :: | -> | \S
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
CLASSES = {"struct", "class", "union", "enum"}
# Parentheses after one of these do not make a function.
NO_FUNCTION = {"__attribute__", "alignas", "decltype", "__typeof__", "__launch_bounds__"}
NO_FUNCTION |= {"requires", "explicit", "noexcept", "sizeof", "static_assert"}
_PAIRS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize(text: str, start: int = 0, end: int | None = None) -> Iterator[Token]:
    """Comments and directives are left out. Each `<` and `>` is a token of its own."""
    for match in _TOKEN.finditer(text, start, len(text) if end is None else end):
        if not match["skip"]:
            yield Token(match[0], match.start())


def is_name(text: str) -> bool:
    return text.replace("$", "_").isidentifier()


class Code:
    """The tokens of some parts of a text. `code[i]` is a token's text, or "" beyond the ends."""

    def __init__(self, text: str, spans: Iterable[tuple[int, int]] | None = None) -> None:
        self.text = text
        spans = [(0, len(text))] if spans is None else spans
        self.tokens = [token for span in spans for token in tokenize(text, *span)]
        self._edits: dict[int, str] = {}
        self._removed: set[int] = set()
        self._resumes: dict[int, int] = {}  # where the text goes on after an edit, if elsewhere

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, i: int) -> str:
        return self.tokens[i].text if 0 <= i < len(self.tokens) else ""

    def reads(self, i: int, *texts: str) -> bool:
        return all(self[i + k] == text for k, text in enumerate(texts))

    def partner(self, i: int) -> int:
        """The bracket that matches the one at `i`, in either direction."""
        step, depth = 1 if self[i] in _PAIRS else -1, 0
        while self[i]:
            depth += (self[i] in _PAIRS) - (self[i] in _PAIRS.values())
            if depth == 0:
                return i
            i += step
        raise SyntaxError("a bracket is not closed")

    def outermost(self, i: int) -> Iterator[int]:
        """From `i` to the end of the brackets round it, without what lies in inner brackets."""
        while self[i] and self[i] not in _PAIRS.values():
            yield i
            i = self.partner(i) + 1 if self[i] in _PAIRS else i + 1

    def outside_templates(self, first: int, end: int) -> Iterator[int]:
        """The same up to `end`, and also without the arguments of templates."""
        depth = 0
        for k in itertools.takewhile(lambda k: k < end, self.outermost(first)):
            if self[k] == "<" and self[k + 1] not in ("<", "=") and self[k - 1] != "operator":
                follows_name = is_name(self[k - 1]) or self.reads(k - 3, "operator", "(", ")")
                depth += follows_name and any(self[later] == ">" for later in range(k, end))
            if not depth:
                yield k
            depth -= depth > 0 and self[k] == ">" and self.spelled(k, k + 2) != ">="

    def spelled(self, first: int, stop: int) -> str:
        """These tokens, with their edits, on one line."""
        parts = []
        for i in range(first, stop):
            apart = i > first and self.tokens[i - 1].end != self.tokens[i].start
            parts.append(" " * apart + self._edits.get(i, self[i]))
        return "".join(parts)

    def replace(self, i: int, text: str) -> None:
        self._edits[i] = text
        self._removed.discard(i)

    def remove(self, first: int, stop: int) -> None:
        self._edits.update(dict.fromkeys(range(first, stop), ""))
        self._removed.update(range(first, stop))

    def is_removed(self, i: int) -> bool:
        return i in self._removed

    def append(self, i: int, text: str) -> None:
        if i not in self._removed:
            self._edits[i] = self._edits.get(i, self[i]) + text

    def between(self, first: int, last: int) -> str:
        """The text between two tokens as it was, with its line breaks and directives."""
        return self.text[self.tokens[first].end : self.tokens[last].start]

    def replace_between(self, first: int, last: int, text: str) -> None:
        self.append(first, text)
        self._resumes[first] = self.tokens[last].start

    def edited(self) -> str:
        parts, done = [], 0
        for i, text in sorted(self._edits.items()):
            parts += [self.text[done : self.tokens[i].start], text]
            done = self._resumes.get(i, self.tokens[i].end)
        return "".join([*parts, self.text[done:]])

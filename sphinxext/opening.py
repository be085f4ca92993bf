"""Reads the three fields with which every tutorial opens."""

import re
from dataclasses import dataclass

FIELDS = ("You will build", "You need", "Read first")
PATTERN = re.compile("".join(rf"^:{name}: (.+(?:\n +.+)*)\n?" for name in FIELDS), re.M)


@dataclass(frozen=True)
class Opening:
    build: str
    needs: tuple[str, ...]
    """Names for pip, or `opwright`, a template's name, `derivatives.py` or `a C++ compiler`."""
    read_first: str


def read(docstring: str) -> Opening:
    match = PATTERN.search(docstring)
    if not match:
        fields = ", ".join(f"':{name}:'" for name in FIELDS)
        raise ValueError(f"the docstring needs the fields {fields}, in that order")
    build, needs, read_first = (" ".join(text.split()) for text in match.groups())
    return Opening(build, tuple(needs.split(", ")), read_first)

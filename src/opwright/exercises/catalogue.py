"""Reads the exercises, for the command and for the site."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).with_name("data")
Edits = list[list[str]]  # pairs of a text that occurs once, and what replaces it


@dataclass(frozen=True)
class Exercise:
    name: str
    number: int
    title: str
    teaches: str
    task: str
    hint: str
    answer: Edits
    """What turns the stub into the answer."""
    mistakes: list[dict[str, str]]
    """For the tests. Each replaces `old` with `new` in the answer, and the check then `says` so."""
    operator: str = ""
    """The operator whose rules are to be written, and whose kernel must stay as it is."""
    forbidden: tuple[str, ...] = ()
    """The functions of PyTorch's that would do the whole task."""

    @property
    def stub(self) -> Path:
        (path,) = (DATA / self.name).glob(f"{self.name}.*")
        return path

    def solved(self) -> str:
        text = self.stub.read_text("utf-8")
        for old, new in self.answer:
            if text.count(old) != 1:
                raise ValueError(f"{self.stub.name} has {old!r} {text.count(old)} times, not once")
            text = text.replace(old, new)
        return text


@functools.cache
def exercises() -> dict[str, Exercise]:
    paths = DATA.glob("*/exercise.toml")
    found = [Exercise(path.parent.name, **tomllib.loads(path.read_text("utf-8"))) for path in paths]
    return {each.name: each for each in sorted(found, key=lambda each: each.number)}

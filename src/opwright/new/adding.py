"""`opwright add`: an example's files under a new stem, and the support files that they need."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from opwright import __version__
from opwright.new import names, project, record, sources, updating
from opwright.new.manifest import Template, with_entry
from opwright.new.project import Files
from opwright.new.renaming import Renaming


@dataclass
class Addition:
    created: Files
    replaced: Files
    edited: list[Path]  # support files that the copy uses, and that the user has changed or linked


def plan(root: Path, made: record.Record, name: str, stem: str) -> Addition:
    """Return what to write, and note the support files among that in `made`."""
    original, old = Template(made.template), f"extension_{made.template}"
    example = original.example(stem).files
    names.check_operator(name, old)
    renaming = Renaming(stem, name, old)

    def named(files: Files) -> Files:  # last, since the package's name may hold the stem
        return project.rename(files, made.template, made.package)

    copy = named({renaming.path(path): renaming.text(text) for path, text in example.items()})
    ((index, entry),) = named({original.index: renaming.text(original.entry(stem))}).items()
    if not (root / index).is_file():
        raise ValueError(f"{root / index} is missing, and the new operator needs a line in it.")
    listed = (root / index).read_bytes()
    template = Template(made.template, made.package)
    support = template.support
    if problem := (
        _taken_file(root, copy, support)
        or _taken_operator(root, copy, made.package)
        or (name in sources.tokens(index, listed) and f"{index} already uses it")
        or _taken_word(named(example), copy, renaming, template)
    ):
        raise ValueError(f"cannot use the name {name!r}: {problem}.")

    needed = sources.needed(copy, support)
    states = {path: made.state(root, path, text) for path, text in needed.items()}
    update = updating.Update()
    if "outdated" in states.values():  # all together, since they were tested together
        update = updating.plan(root, made, sources_only=True)
    if waiting := [path for path in needed if path in update.waiting]:
        raise ValueError(
            f"the example {stem} needs a newer {waiting[0]}, and that needs "
            f"{update.waiting[waiting[0]]}. `opwright update` shows what to merge."
        )
    brought = {path: text for path, text in needed.items() if states[path] == "missing"}
    edited = [path for path in needed if states[path] == "edited" or path in update.linked]
    for path in edited:
        users = copy | {user: text for user, text in needed.items() if user not in edited}
        users = {p: text for p, text in users.items() if path in sources.needed({p: text}, support)}
        if lacking := sources.lacking(users, template, path, (root / path).read_bytes()):
            raise ValueError(
                f"the example {stem} needs {', '.join(lacking)} from {path}, which you have "
                "edited or linked. `opwright update` shows what to merge into it."
            )
    made.note(brought)
    made.opwright = __version__
    replaced = update.replaced | {index: with_entry(listed, name, entry)}
    return Addition(copy | brought | update.created, replaced, edited)


def _taken_file(root: Path, copy: Files, support: Files) -> str | None:
    for path in copy:
        if os.path.lexists(root / path):
            return f"{path} exists"
        if path in support:
            return f"{path} is one of the template's support files"
        if path.suffix == ".py" and (root / path.with_suffix("") / "__init__.py").exists():
            return f"the package {path.with_suffix('')} exists"
        if path.suffix == ".h" and names.is_system_header(path.stem):
            return f"{path} would hide the system's <{path.name}> from the compiler"
    return None


def _taken_operator(root: Path, copy: Files, package: str) -> str | None:
    """An example may define several operators, such as STEM and STEM_backward."""

    def operators(text: bytes) -> set[bytes]:
        return set(re.findall(rb'(?:\.def(?:ine)?\(\s*"|"%s::)(\w+)[(."]' % package.encode(), text))

    new = {operator for text in copy.values() for operator in operators(text)}
    for path, text in project.read_sources(root, ["csrc", "src"]).items():
        if both := new & operators(text):
            return f"{path} already has the operator {package}::{min(both).decode()}"
    return None


def _taken_word(example: Files, copy: Files, renaming: Renaming, template: Template) -> str | None:
    """Find a renamed function, class or constant whose new name already means something there."""

    def unqualified(path: Path, text: bytes) -> set[str]:
        pairs = itertools.pairwise(["", *sources.tokens(path, text)])
        return {word for before, word in pairs if word.isidentifier() and before not in (".", "::")}

    for (path, text), new_path in zip(example.items(), copy, strict=True):
        present = unqualified(path, text)
        new = {renaming.word(word) for word in present if renaming.word(word) != word}
        taken = {word for word in present if renaming.word(word) == word}
        if path.suffix in project.CPP:
            for header, code in sources.needed({path: text}, example | template.support).items():
                own = unqualified(header, code) if header in example else set()
                words = own | sources.definitions(template, header)
                taken |= {word for word in words if renaming.word(word) == word}
            taken |= set(names.CPP_GLOBALS.split())
        if both := new & taken:
            return f"{min(both)} would mean two things in {new_path}"
    return None

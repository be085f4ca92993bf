"""What a source file includes and uses, judged from its text, since the user may have edited it."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from opwright.emulator.cuda.tokens import tokenize
from opwright.new.manifest import Template
from opwright.new.project import CPP, Files

_PYTHON_PROSE = r'#.*|"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*"' + r"|'(?:\\.|[^'\\\n])*'"
_IMPORT = re.compile(rb"^[ \t]*((?:from \S+ )?import (?:\([^)]*\)|.*))", re.M)


def tokens(path: Path, text: bytes) -> list[str]:
    """Return the file's words and signs, without what its comments and strings say."""
    source = text.decode(errors="replace")
    if path.suffix in CPP:  # with no `#`, a directive is read like any other line
        return [token.text for token in tokenize(source.replace("#", " "))]
    return re.findall(r"\w+|\S", re.sub(_PYTHON_PROSE, "", source))


def definitions(template: Template, path: Path) -> set[str]:
    """The names that one of the template's shared headers or modules offers to other files."""
    if path.suffix != ".py":
        return template.defines.get(path, set())
    names = set()
    for node in ast.parse(template.files[path]).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.ImportFrom) and path.name == "__init__.py":
            names |= {alias.asname or alias.name for alias in node.names}
    return {name for name in names if not name.startswith("_")}


def needed(users: Files, support: Files) -> Files:
    """Return the files of `support` that `users` include or import, directly or through others."""
    found: Files = {}
    while users:
        named = {path for user in users.items() for path in _candidates(*user)}
        users = {path: text for path, text in support.items() if path in named - found.keys()}
        found |= users
    return found


def lacking(users: Files, template: Template, path: Path, present: bytes) -> list[str]:
    """The names that `users` take from the template's file `path`, and that `present` lacks."""
    same_language = [user for user in users if (user.suffix in CPP) == (path.suffix in CPP)]
    used = {word for user in same_language for word in tokens(user, users[user])}
    return sorted(used & definitions(template, path) - set(tokens(path, present)))


@functools.cache
def _candidates(path: Path, text: bytes) -> set[Path]:
    """Every path that the file's includes or imports could mean."""
    found = set()
    if path.suffix in CPP:
        for name in re.findall(r'^\s*#\s*include\s*"(.+?)"', text.decode(errors="replace"), re.M):
            found |= {path.parent / name, Path("csrc", name)}
    elif path.suffix == ".py":
        for level, parts in _imports(text):
            roots = path.parents[level - 1 : level] if level else (Path("src"), path.parent)
            for module in (root.joinpath(*parts) for root in roots):
                found |= {module / "__init__.py", Path(f"{module}.py")}
    return found


def _imports(text: bytes) -> Iterable[tuple[int, list[str]]]:
    # Statement by statement, since the user may still be writing the rest of the file.
    for statement in _IMPORT.findall(text):
        try:
            node = ast.parse(statement).body[0]
        except (SyntaxError, ValueError):
            continue  # a line of prose
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield node.level, module
            yield from ((node.level, [*module, alias.name]) for alias in node.names)

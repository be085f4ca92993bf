"""What a source file includes, defines and uses, judged from its text."""

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path

from opwright.new.project import CPP, Files

CPP_PROSE = r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"'
_PYTHON_PROSE = r'#.*|"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*"' + r"|'(?:\\.|[^'\\\n])*'"
# clang-format indents nothing in a namespace, so a definition starts in the first column.
_CPP_DEFINITION = re.compile(
    r"^#define (\w+)|^(?:struct|class) (\w+)|^(?!template\b)[\w\[][^=(\n]*?[ &*](\w+)(?:\(| =)",
    re.M,
)
_IMPORT = re.compile(rb"^[ \t]*((?:from \S+ )?import (?:\([^)]*\)|.*))", re.M)


def is_support(path: Path, text: bytes) -> bool:
    """Whether `opwright update` looks after this file. The package's `__init__.py` is such a
    file, with or without the line that says so, because it has to match the modules it imports."""
    return b"Support file:" in text.partition(b"\n")[0] or (
        path.match("src/*/__init__.py") and len(path.parts) == 3
    )


def code(path: Path, text: bytes) -> str:
    """Return the text without its comments and strings."""
    prose = CPP_PROSE if path.suffix in CPP else _PYTHON_PROSE
    return re.sub(prose, "", text.decode(errors="replace"))


def words(path: Path, text: bytes) -> set[str]:
    return set(re.findall(r"\w+", code(path, text)))


def definitions(path: Path, text: bytes) -> set[str]:
    """The names that one of the template's headers or modules offers to other files."""
    if path.suffix in CPP:
        return {"".join(groups) for groups in _CPP_DEFINITION.findall(code(path, text))}
    names = set()
    for node in ast.parse(text).body if path.suffix == ".py" else ():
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


def lacking(users: Files, path: Path, new: bytes, present: bytes) -> list[str]:
    """The names that `users` take from the file `path`, which `new` has and `present` lacks."""
    same_language = [user for user in users if (user.suffix in CPP) == (path.suffix in CPP)]
    used = {word for user in same_language for word in words(user, users[user])}
    return sorted(used & definitions(path, new) - words(path, present))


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

"""What a page shows of a tutorial, and the rules that a tutorial must keep."""

import textwrap

import pytest
from pygments.token import Comment, Keyword, String

from scripts.sources import ROOT
from sphinxext import cells, rules
from sphinxext.site.lexer import PythonWithNativeCode

OPENING = '"""\nTitle\n=====\n\n:You will build: A.\n:You need: torch\n:Read first: B.\n"""\n'
FINISHED = "\n# %% finished\nprint(1)\n"
FAILURE = """
try:
    call(
        1,
    )
except ValueError as error:
    print(error)
else:
    raise AssertionError("no error")
"""


@pytest.fixture
def read(tmp_path):
    def cells_of(text):
        (tmp_path / "page.py").write_text(text)
        return cells.read(tmp_path / "page.py")

    return cells_of


@pytest.mark.parametrize(
    ("kind", "code", "shown"),
    [
        ("", "x = 1\n# why\nassert x\nprint(x)\nassert_close(\n    x, 1\n)", "x = 1\nprint(x)"),
        ("", "for x in y:\n    print(x)\n    a.assert_close(x)", "for x in y:\n    print(x)"),
        ("", "assert 1", ""),
        ("", FAILURE, "# This raises ValueError.\ncall(\n    1,\n)"),
        (
            "",
            "if x:" + textwrap.indent(FAILURE, "    "),
            "if x:\n    # This raises ValueError.\n    call(\n        1,\n    )",
        ),
        ("", "try:\n    a()\nexcept OSError:\n    b()", "try:\n    a()\nexcept OSError:\n    b()"),
        ("", "if x: assert y\nz = 1", "if x: assert y\nz = 1"),
        ("", "z = 1; assert z", "z = 1; assert z"),
        ("test", "assert x", "assert x"),
        ("finished", "assert x", "assert x"),
        ("hidden", "x = 1", ""),
    ],
)
def test_what_is_shown(read, kind, code, shown):
    assert read(f"{OPENING}# %% {kind}\n# Text.\n\n{code}\n")[-1].shown == shown


def test_a_kind_ends_at_the_next_cell(read):
    page = read(f"{OPENING}a = 1\n# %% setup: Some helpers\nb = 1\n# %%\n# Text.\n\nc = 1\n")
    assert [(cell.kind, cell.title) for cell in page[1:]] == [
        ("lesson", ""),
        ("setup", "Some helpers"),
        ("text", ""),
        ("lesson", ""),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('"""\nTitle\n=====\n"""\n' + FINISHED, "the docstring needs the fields"),
        (OPENING + "x = 1\n", "needs one cell that starts with '# %% finished', but this has 0"),
        (OPENING + "# %% hiden\nx = 1\n" + FINISHED, "line 10: 'hiden' is not a kind of cell"),
        (OPENING + "def f(x):\n    assert x\n" + FINISHED, "an assertion would be shown"),
        (OPENING + "for x in ():\n    assert x\n" + FINISHED, "an assertion would be shown"),
        (OPENING + "import plt\nplt.show()\n" + FINISHED, "plotting code would be shown"),
        (OPENING + "# %% hidden\nx = 1\n# %%\nprint(x)\n" + FINISHED, "x: not defined in a cell"),
        (OPENING + "x = 1  # WRONG: no\n# %%\nprint(x)\n" + FINISHED, "that the reader can copy"),
        (OPENING + "x = 1\n# %% finished\nprint(lambda: x)\n", "the finished cell must run alone"),
        (OPENING + "# %% finished\nx = 1  # WRONG: no\n", "the finished cell holds a mistake"),
        (OPENING + "terminal.run('a')\nterminal.run('b')\n", "must be its last step"),
        (OPENING + "terminal.run('a')\nprint(1)\n", "may hold only steps and checks"),
    ],
)
def test_a_broken_rule_is_named(read, text, complaint):
    (problem,) = rules.broken_by(read(text))
    assert complaint in problem


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/*/*.py")), ids=lambda p: p.stem)
def test_each_tutorial_keeps_the_rules(script):
    assert list(rules.broken_by(cells.read(script))) == []


@pytest.mark.parametrize("before", ["SOURCE = r", "SOURCE = ", "load(\n    "])
def test_native_code_in_a_string_is_highlighted(before):
    code = f'{before}"""\n#include <x>\ndouble y;  // why\n"""\ntext = """double"""\n'
    tokens = list(PythonWithNativeCode().get_tokens(code))
    assert "".join(value for _, value in tokens) == code
    assert (Comment.Single, "// why\n") in tokens
    assert [kind for kind, value in tokens if value == "double"] == [Keyword.Type, String.Double]

"""Shows a tutorial's opening and its cells. sphinxext/pages.py writes these directives."""

import html
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from scripts.sources import ROOT
from sphinxext import cells, opening
from sphinxext.site import install

WRONG = "Wrong on purpose. Do not copy this block."
FAILS = "Fails on purpose. The error is beneath the block."
FINISHED = "Complete. This block needs no other block of the page."
_OUTPUT_COLUMNS = 95  # what fits on a laptop
_HOW_TO_FOLLOW = (
    "The blocks build on each other, so run them in order{setup}. Skip those with a red label, "
    "which show mistakes. `One block near the end <#finished>`__ holds the finished code and runs "
    "alone. The :download:`script <{name}.py>` and the :download:`notebook <{name}.ipynb>` also "
    "have the checks and the plotting code that this page leaves out."
)


def setup(app: Sphinx) -> None:
    app.add_directive("opening", OpeningDirective)
    app.add_directive("cell", CellDirective)
    app.add_directive("formerly", FormerlyDirective)
    app.connect("doctree-read", _mark_blocks)


def script_of(docname: str) -> Path:
    return ROOT / "tutorials" / f"{docname.removeprefix('course/')}.py"


def _raw(text: str) -> nodes.raw:
    return nodes.raw("", text, format="html")


def _labelled(block: nodes.literal_block, label: str, kind: str) -> nodes.container:
    if kind == "mistake":
        block["classes"].append("no-copy")
    heading = _raw(f'<p class="block-label">{label}</p>')  # raw, so that search leaves it out
    return nodes.container("", heading, block, classes=["labelled", kind])


class OpeningDirective(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        script = script_of(self.env.docname)
        page = cells.read(script)
        fields = opening.read(page[0].source)
        setup = ", set-up included" * any(cell.kind == "setup" for cell in page)
        rows = {
            "You will build": self.parse_text_to_nodes(fields.build),
            "You need": [
                *self.parse_text_to_nodes(install.describe(fields.needs)),
                *install.as_nodes(self, fields.needs),
            ],
            "Read first": self.parse_text_to_nodes(fields.read_first),
            "How to follow": self.parse_text_to_nodes(
                _HOW_TO_FOLLOW.format(name=script.stem, setup=setup)
            ),
        }
        items = (
            nodes.definition_list_item("", nodes.term("", name), nodes.definition("", *body))
            for name, body in rows.items()
        )
        return [nodes.definition_list("", *items, classes=["opening"])]


class CellDirective(SphinxDirective):
    """`cell:: NUMBER` shows that cell of the page's script. The content is the cell's output."""

    required_arguments = 1
    has_content = True

    def run(self) -> list[nodes.Node]:
        script = script_of(self.env.docname)
        self.env.note_dependency(str(script))
        cell = cells.read(script)[int(self.arguments[0])]
        block = nodes.literal_block(cell.shown, cell.shown, language="python")
        code: list[nodes.Node] = [block] if cell.shown else []
        if cell.kind == "setup":
            title = f"Set-up: {html.escape(cell.title)}" if cell.title else "Set-up"
            code = [_raw(f'<details class="setup"><summary>{title}</summary>'), block]
            code.append(_raw("</details>"))
        elif cell.kind == "finished":
            code = [_raw('<span id="finished"></span>'), _labelled(block, FINISHED, "finished")]
        elif cell.fails and not cell.is_wrong:
            code = [_labelled(block, FAILS, "mistake")]
        # notebooks.py cuts the page at these comments.
        start = _raw(f"<!--cell {self.arguments[0]}-->")
        return [start, *code, *self.parse_content_to_nodes(), _raw("<!--/cell-->")]


class FormerlyDirective(SphinxDirective):
    """`formerly:: HEADING` keeps the address of a heading that was renamed."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        return [_raw(f'<span class="formerly" id="{nodes.make_id(self.arguments[0])}"></span>')]


def _mark_blocks(app: Sphinx, doctree: nodes.document) -> None:
    """On every page, label the code that is wrong, and wrap each output that is not in columns."""
    for block in list(doctree.findall(nodes.literal_block)):
        lines = block.astext().splitlines()
        if "sphx-glr-script-out" in block["classes"]:
            is_table = "  " in block.astext() and max(map(len, lines)) <= _OUTPUT_COLUMNS
            block["classes"] += [] if is_table else ["wrap"]
        elif wrong := [number for number, line in enumerate(lines, 1) if "WRONG:" in line]:
            marked = block.deepcopy()
            marked["highlight_args"] = {"hl_lines": wrong}
            block.parent.replace(block, _labelled(marked, WRONG, "mistake"))

"""Shows a tutorial's opening and its cells. sphinxext/pages.py writes these directives."""

import html
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from scripts.sources import ROOT
from sphinxext import cells, opening
from sphinxext.site import install, terminal
from sphinxext.site.labels import FAILS, FINISHED, WRONG, labelled, raw, wrong_lines

_OUTPUT_COLUMNS = 95  # what fits on a laptop
_IN_PYTHON = (
    "The Python blocks build on each other, so copy them in order{setup}, into a file or a "
    "notebook. Python's ``>>>`` prompt will not do, because a blank line ends a function there."
)
_MISTAKES = "Skip the blocks with a red label, which show mistakes."
_IN_A_TERMINAL = (
    "Open a terminal in an empty folder. Save each file under the name above it, and type the "
    "commands in order. The output beneath them is what they printed when this site was built."
)
_FINISHED = "`One block near the end <#finished>`__ holds the finished code and runs alone."
_DOWNLOADS = (
    "The :download:`script <{name}.py>` and the :download:`notebook <{name}.ipynb>` do all of it "
    "for you, with the checks and the plotting code that this page leaves out."
)


def setup(app: Sphinx) -> None:
    app.add_directive("opening", OpeningDirective)
    app.add_directive("cell", CellDirective)
    app.connect("doctree-read", _mark_blocks)


def script_of(docname: str) -> Path:
    return ROOT / "tutorials" / f"{docname.removeprefix('course/')}.py"


class OpeningDirective(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        script = script_of(self.env.docname)
        page = cells.read(script)
        fields = opening.read(page[0].source)
        setup = ", set-up included" * any(cell.kind == "setup" for cell in page)
        sentences = [
            _IN_PYTHON * any(cell.shown for cell in page),
            _MISTAKES * any(cell.is_wrong or cell.fails for cell in page),
            _IN_A_TERMINAL * any(cell.steps for cell in page),
            _FINISHED * any(cell.kind == "finished" for cell in page),
            _DOWNLOADS,
        ]
        rows = {
            "You will build": self.parse_text_to_nodes(fields.build),
            "You need": [
                *self.parse_text_to_nodes(install.describe(fields.needs)),
                *install.as_nodes(self, fields.needs),
            ],
            "Read first": self.parse_text_to_nodes(fields.read_first),
            "How to follow": self.parse_text_to_nodes(
                " ".join(filter(None, sentences)).format(name=script.stem, setup=setup)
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
        if cell.steps:
            code = [node for step in cell.steps for node in terminal.show(step)]
        elif cell.kind == "setup":
            title = f"Set-up: {html.escape(cell.title)}" if cell.title else "Set-up"
            code = [raw(f'<details class="setup"><summary>{title}</summary>'), block]
            code.append(raw("</details>"))
        elif cell.kind == "finished":
            code = [raw('<span id="finished"></span>'), labelled(block, FINISHED, "finished")]
        elif cell.fails and not cell.is_wrong:
            code = [labelled(block, FAILS, "mistake")]
        # notebooks.py cuts the page at these comments.
        start = raw(f"<!--cell {self.arguments[0]}-->")
        return [start, *code, *self.parse_content_to_nodes(), raw("<!--/cell-->")]


def _mark_blocks(app: Sphinx, doctree: nodes.document) -> None:
    """On every page, label the code that is wrong, and wrap each output that is not in columns."""
    for block in list(doctree.findall(nodes.literal_block)):
        lines = block.astext().splitlines()
        if "sphx-glr-script-out" in block["classes"]:
            is_table = "  " in block.astext() and max(map(len, lines)) <= _OUTPUT_COLUMNS
            block["classes"] += [] if is_table else ["wrap"]
        elif "file" not in block["classes"] and (wrong := wrong_lines(block.astext())):
            marked = block.deepcopy()
            marked["highlight_args"] = {"hl_lines": wrong}
            block.parent.replace(block, labelled(marked, WRONG, "mistake"))

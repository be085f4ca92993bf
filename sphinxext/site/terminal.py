"""Shows the steps of a terminal cell: each file whole and by name, and commands as commands."""

import difflib
import html

from docutils import nodes

from sphinxext import native
from sphinxext.site.labels import DRAFT, FAILS, labelled, raw, wrong_lines
from sphinxext.steps import Commands, File


def show(step: File | Commands) -> list[nodes.Node]:
    if isinstance(step, Commands):
        block = nodes.literal_block(step.text, step.text, language="sh", classes=["commands"])
        shown: list[nodes.Node] = [labelled(block, FAILS, "draft") if step.fails else block]
        note = '<p class="output-note">The output, shortened:</p>'
        return shown + [raw(note)] * step.is_shortened

    text = step.text.rstrip("\n")
    block = nodes.literal_block(text, text, language=native.language(step.path), force=True)
    block["classes"].append("file")
    wrong, changed = wrong_lines(text), _changed_lines(step)
    block["highlight_args"] = {"hl_lines": wrong or changed}
    title = f"<code>{html.escape(step.path)}</code>"
    if changed and not wrong:
        title += ", whole. The marked lines are new or changed."
    caption = raw(f'<p class="file-name">{title}</p>')
    return [caption, labelled(block, DRAFT, "draft") if wrong else block]


def _changed_lines(file: File) -> list[int]:
    if file.before is None:
        return []
    matcher = difflib.SequenceMatcher(None, file.before.splitlines(), file.text.splitlines(), False)
    changes = (opcode for opcode in matcher.get_opcodes() if opcode[0] != "equal")
    return [number + 1 for *_, start, end in changes for number in range(start, end)]

"""The labels that say whether a block is to be copied."""

from docutils import nodes

WRONG = "Wrong on purpose. Do not copy this block."
DRAFT = "Wrong on purpose, in the marked line. A later step puts it right."
FAILS = "Fails on purpose. The error is beneath the block."
FINISHED = "Complete. This block needs no other block of the page."


def raw(text: str) -> nodes.raw:
    return nodes.raw("", text, format="html")


def labelled(block: nodes.literal_block, label: str, kind: str) -> nodes.container:
    """`kind` is mistake, finished, or draft: a mistake that the reader is meant to make too."""
    if kind == "mistake":
        block["classes"].append("no-copy")
    heading = raw(f'<p class="block-label">{label}</p>')  # raw, so that search leaves it out
    return nodes.container("", heading, block, classes=["labelled", kind])


def wrong_lines(text: str) -> list[int]:
    return [number for number, line in enumerate(text.splitlines(), 1) if "WRONG:" in line]

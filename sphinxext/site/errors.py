"""Gives the search page the messages of docs/troubleshooting.md, and the page that teaches each
term of the glossary. _static/errors.js matches them."""

import json
import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import docname_join

from scripts.sources import TEMPLATES

PAGE, GLOSSARY = "docs/troubleshooting", "docs/glossary"


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", _add_to_search_page)


def entries(doctree: nodes.document) -> list[dict[str, Any]]:
    """An entry's messages are its heading, and the code in a paragraph that starts "Also reads"."""
    found = []
    for section in doctree.findall(nodes.section):
        if section.next_node(nodes.section):
            continue
        title, messages = section[0].astext(), []
        paragraphs = [node for node in section.children if isinstance(node, nodes.paragraph)]
        for paragraph in paragraphs:
            if paragraph.astext().startswith("Also reads"):
                messages += [code.astext() for code in paragraph.findall(nodes.literal)]
        # A project made by `opwright new` has its own name where the template has its.
        wildcard = "|".join([r"\.\.\.", *TEMPLATES])
        found.append(
            {
                "title": title,
                "anchor": section["ids"][0],
                "advice": " ".join(paragraphs[0].astext().split()),
                "messages": [re.split(wildcard, message) for message in [title, *messages]],
            }
        )
    return found


def lessons(glossary: nodes.document) -> dict[str, str]:
    """By term, the first page to which its definition sends the reader."""
    found: dict[str, str] = {}
    for item in glossary.findall(nodes.definition_list_item):
        for link in item.findall(addnodes.pending_xref):
            if link["reftype"] == "doc":
                term = item[0].astext().lower()
                found.setdefault(term, docname_join(GLOSSARY, link["reftarget"]))
    return found


def _add_to_search_page(app: Sphinx, page: str, *_: Any) -> None:
    if page == "search" and PAGE in app.env.all_docs:
        data = json.dumps({"page": PAGE, "entries": entries(app.env.get_doctree(PAGE))})
        escaped = data.replace("<", r"\u003c")
        app.add_js_file(None, body=f"const TROUBLESHOOTING = {escaped};")
        terms = json.dumps(list(lessons(app.env.get_doctree(GLOSSARY)).items()))
        app.add_js_file(None, body=f"const LESSONS = new Map({terms});")
        app.add_js_file("errors.js")

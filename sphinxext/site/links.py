"""Links PyTorch's names to its documentation, and ours to the API reference, in text and in code.

PyTorch's addresses come from torch_docs.toml, so that the build needs no network.
"""

import functools
import html
import re
import tomllib
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

from scripts.sources import TEMPLATES

# A name of one word links only if it cannot be ordinary code: it has a "_", or it is one of these.
_WORDS = re.compile(r".*_.*|my\w+|opcheck|(grad)+check|vmap|jacfwd|jacrev|hessian|DTensor|audit")
_PARTS = re.compile(
    r"(?P<plain><a .*?</a>|<h\d>.*?</h\d>|<dt class=\"sig.*?</dt>)"
    r'|<code class="docutils literal[^"]*"><span class="pre">(?P<name>[\w.]+)(\(\))?</span></code>'
    r'|(?P<code><div class="[^"]*highlight-python.*?</pre>)',
    re.S,
)
_NAME, _DOT = r'<span class="nd?">@?\w+</span>', '<span class="o">.</span>'
_CHAIN = re.compile(f"({re.escape(_DOT)})?({_NAME}(?:{re.escape(_DOT)}{_NAME})*)")
_IMPORTED = re.compile(r"^from (?:torch|opwright|derivatives|extension_)\S* import (.+)", re.M)


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", _link_page, priority=400)


@functools.cache
def torch_names() -> dict[str, str]:
    table = tomllib.loads(Path(__file__).with_name("torch_docs.toml").read_text())
    pages = {name: f"generated/{name}.html#{name}" for name in table["generated"]}
    pages |= {name: f"{page}#{name}" for page, names in table["pages"].items() for name in names}
    return {name: table["base"] + page for name, page in (pages | table["others"]).items()}


class Linker:
    """Links the names on one page."""

    def __init__(self, addresses: dict[str, str], body: str, page: str) -> None:
        self.addresses, self.body, text = addresses, body, _text(body)
        # A function that several templates have is linked only where one of them is meant.
        named = tuple(template for template in TEMPLATES if template in text)
        self.templates = tuple(filter(page.endswith, named)) or named
        self.imported = set(re.findall(r"\w+", " ".join(_IMPORTED.findall(text))))
        self.endings: dict[str, list[str]] = {}
        for name in addresses:
            words = name.split(".")
            for start in range(1, len(words)):
                self.endings.setdefault(".".join(words[start:]), []).append(name)

    def address(self, name: str) -> str | None:
        name = re.sub(r"^F\.", "torch.nn.functional.", name)
        if name in self.addresses:
            return self.addresses[name]
        found = self.endings.get(name, [])
        if "." not in name and not (_WORDS.fullmatch(name) or name in self.imported):
            return None
        if len(found) > 1 and all(other.startswith(TEMPLATES) for other in found):
            found = [other for other in found if other.startswith(self.templates)]
        if name == "vmap":
            found = ["torch.vmap"]  # which torch.func has too
        return self.addresses[found[0]] if len(found) == 1 else None

    def link(self) -> str:
        return _PARTS.sub(self._link_part, self.body)

    def _link_part(self, part: re.Match[str]) -> str:
        if part["code"]:
            return _CHAIN.sub(self._link_chain, part[0])
        return _anchor(part["name"] and self.address(part["name"]), part[0])

    def _link_chain(self, chain: re.Match[str]) -> str:
        """Link the longest known start of `a.b.c`, or else `c` if it is a known method."""
        spans = chain[2].split(_DOT)
        words = [_text(span).lstrip("@") for span in spans]
        for end in range(0 if chain[1] else len(words), 0, -1):
            is_known = end > 1 or (len(words) == 1 and words[0] in self.imported)
            if is_known and (address := self.address(".".join(words[:end]))):
                return _DOT.join([_anchor(address, _DOT.join(spans[:end])), *spans[end:]])
        is_method = (chain[1] or len(words) > 1) and words[0] not in ("torch", "tl", "np", "self")
        if is_method and "_" in words[-1]:
            spans[-1] = _anchor(self.address(words[-1]), spans[-1])
        return (chain[1] or "") + _DOT.join(spans)


def _text(markup: str) -> str:
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def _anchor(address: str | None, markup: str) -> str:
    return f'<a class="name" href="{address}">{markup}</a>' if address else markup


def _link_page(app: Sphinx, page: str, _: str, context: dict[str, Any], doctree: Any) -> None:
    if doctree is None:
        return
    ours = {
        name: f"{app.builder.get_relative_uri(page, docname)}#{anchor}"
        for name, _, _, docname, anchor, priority in app.env.get_domain("py").get_objects()
        if priority >= 0  # not the other names of one object
    }
    context["body"] = Linker(torch_names() | ours, context["body"], page).link()

"""Turns what a page needs into the commands that install it, from wherever this site is."""

import re
import shlex
from collections.abc import Sequence

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from scripts.sources import ROOT, TEMPLATES
from sphinxext.site.addresses import Addresses
from sphinxext.site.downloads import DERIVATIVES, FILES, FOLDER, SOURCE_FOLDER

# The name under which Python imports each of our own things, and the download that holds it.
_OURS = {"opwright": "wheel", "derivatives.py": "derivatives.py"} | dict.fromkeys(
    TEMPLATES, "source"
)
# What plain `torch` means among a page's needs: the oldest release that the tool supports.
_OLDEST_TORCH = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[0]
# pip would replace an older torch, and the new one might not fit this machine's CUDA toolkit.
_KEEP_TORCH = """\
# Installs what this notebook needs, if it is not there yet. It never replaces your torch.
import importlib.metadata
import importlib.util

requirement = "torch>={oldest}"
if importlib.util.find_spec("torch"):
    installed = importlib.metadata.version("torch")
    requirement = f"torch=={{installed}}"
    if [int(number) for number in installed.split(".")[:2]] < [{numbers}]:
        raise RuntimeError(
            f"This notebook needs torch {oldest} or later, but you have {{installed}}. Nothing was "
            "installed. Upgrade torch, restart the notebook's kernel, and run this cell again."
        )"""


def setup(app: Sphinx) -> None:
    app.add_directive("install", InstallDirective)
    app.add_directive("repository", RepositoryDirective)


def oldest_torch(needs: Sequence[str]) -> str:
    named = (need.removeprefix("torch>=") for need in needs if need.startswith("torch>="))
    return next(named, _OLDEST_TORCH)


def describe(needs: Sequence[str]) -> str:
    """Return the needs as a sentence in rST."""
    oldest = oldest_torch(needs)
    words = dict.fromkeys(("torch", f"torch>={oldest}"), f"torch {oldest} or later")
    words |= {"opwright": ":doc:`the opwright tool </docs/install>`"}
    words |= {"derivatives.py": "the file :get:`derivatives.py`"}
    words |= {name: f":doc:`the {name} template </docs/{name}>`" for name in TEMPLATES}
    *others, last = (words.get(need, need) for need in needs)
    return f"{', '.join(others)} and {last}." if others else f"{last}."


def from_pypi(needs: Sequence[str]) -> str:
    names = [need for need in needs if need not in _OURS and " " not in need]
    if {"extension_cpp", "extension_aten"} & set(needs):
        names += ["setuptools>=77", "ninja"]
    if "extension_triton" in needs:
        names.append("hatchling>=1.27")
    names = [
        f"torch>={_OLDEST_TORCH}" if name == "torch" else name for name in dict.fromkeys(names)
    ]
    words = " ".join(f'"{name}"' if ">" in name else name for name in names)
    return words and f"pip install {words}"


def from_us(need: str, addresses: Addresses) -> str:
    """Return the command for one of our own things. With no address it is already downloaded."""
    site, repository = addresses["site"], addresses["repository"]
    url = f"{site}{FOLDER}/{FILES[_OURS[need]]}" if site else repository and f"git+{repository}"
    if need == "opwright":
        return f"pip install {url or './' + FILES['wheel']}"
    if need == "derivatives.py":
        if site or not repository:
            return site and f"curl -fLO {url}"
        file = f"opwright-source/{DERIVATIVES.relative_to(ROOT)}"
        return f"git clone --depth 1 {repository} opwright-source\ncp {file} derivatives.py"
    pip = "pip install --no-build-isolation"
    if url:
        return f"{pip} \\\n    {shlex.quote(f'{url}#subdirectory={need}')}"
    return f"tar xf {FILES['source']}\n{pip} ./{SOURCE_FOLDER}/{need}"


def commands(needs: Sequence[str], addresses: Addresses) -> str:
    lines = [from_pypi(needs), *(from_us(need, addresses) for need in needs if need in _OURS)]
    text = "\n".join(filter(None, lines))
    unpack = f"tar xf {FILES['source']}\n"
    before, first, after = text.partition(unpack)
    return before + first + after.replace(unpack, "")


def to_download(needs: Sequence[str], addresses: Addresses) -> list[str]:
    """Return the keys of the files that the commands expect to find in the current folder."""
    known = addresses["site"] or addresses["repository"]
    return [] if known else list(dict.fromkeys(_OURS[need] for need in needs if need in _OURS))


def notebook_cell(needs: Sequence[str], addresses: Addresses) -> str:
    """Return a cell that installs what is missing, and so leaves a working copy alone."""
    oldest = oldest_torch(needs)
    lines = [_KEEP_TORCH.format(oldest=oldest, numbers=oldest.replace(".", ", "))]
    lines.append("%" + from_pypi(needs).replace(f"torch>={oldest}", "{requirement}"))
    for need in (need for need in needs if need in _OURS):
        lines += ["", f'if not importlib.util.find_spec("{need.removesuffix(".py")}"):']
        for command in from_us(need, addresses).replace("\\\n    ", "").splitlines():
            lines.append(f"    {'%' if command.startswith('pip') else '!'}{command}")
        lines.append("    importlib.invalidate_caches()")
    return "\n".join(lines).replace("%pip install", "%pip install -q")


def as_nodes(directive: SphinxDirective, needs: Sequence[str]) -> list[nodes.Node]:
    addresses = directive.config.addresses
    code = commands(needs, addresses)
    result: list[nodes.Node] = [nodes.literal_block(code, code, language="sh")]
    if keys := to_download(needs, addresses):
        # The directive may stand in MyST or in rST, whose roles differ.
        is_myst = directive.get_source_info()[0].endswith(".md")
        links = " and ".join(f"{{get}}`{key}`" if is_myst else f":get:`{key}`" for key in keys)
        text, _ = directive.parse_inline(f"Download {links}, and run this in the same folder:")
        result.insert(0, nodes.paragraph("", "", *text))
    return result


class InstallDirective(SphinxDirective):
    """`install:: NEED, NEED` shows the commands for a list like that of `You need`."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list[nodes.Node]:
        return as_nodes(self, self.arguments[0].split(", "))


class RepositoryDirective(SphinxDirective):
    """Shows how to clone the repository, if its address is known."""

    def run(self) -> list[nodes.Node]:
        if not (address := self.config.addresses["repository"]):
            return []
        link, code = nodes.reference("", "the repository", refuri=address), f"git clone {address}"
        return [
            nodes.paragraph("", "", nodes.Text("Or clone "), link, nodes.Text(":")),
            nodes.literal_block(code, code, language="sh"),
        ]

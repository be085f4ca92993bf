"""Shows a picture of the emulator's that ends a cell, as a notebook does."""

import textwrap
from pathlib import Path
from typing import Any

from opwright.emulator import Picture


def scrape(_: Any, variables: dict[str, Any], __: Any) -> str:
    """An image scraper. Sphinx-Gallery keeps a cell's last value under the name `___`."""
    picture = variables["example_globals"].get("___")
    variables["example_globals"]["___"] = None  # or the next cell would show it again
    if not isinstance(picture, Picture):
        return ""
    # The file is for the gallery card. The page holds the drawing itself, to give it its colours.
    picture.save(Path(next(variables["image_path_iterator"])).with_suffix(".svg"))
    markup = f'<div class="picture">{picture.svg}</div>'
    return f"\n.. raw:: html\n\n{textwrap.indent(markup, '   ')}\n"

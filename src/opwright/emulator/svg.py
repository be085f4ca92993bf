"""Boxes, lines and text, in colours that suit a light page and a dark one."""

import html
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

LEFT, RIGHT, _WIDTH = 62, 742, 750  # of the drawing, beside its labels
GOOD, BAD = "#2f8fdd", "#e8592f"
# Inside a page the picture takes that page's text colour. This is for a file that is opened alone.
_ALONE = (
    "<style>svg:root{color:#222;background:#fff}"
    "@media(prefers-color-scheme:dark){svg:root{color:#ddd;background:#1a1c1e}}</style>"
)


@dataclass(frozen=True)
class Picture:
    """A drawing of accesses that an emulated kernel made. A notebook shows one that ends a cell."""

    #: What it shows, in a sentence or two.
    caption: str
    #: The drawing, as the text of an SVG file.
    svg: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawing to a file whose name ends in `.svg`. Any browser opens it."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"a picture is an SVG file, so its name must end in .svg: {path}")
        Path(path).write_text(self.svg, "utf-8")

    def _repr_html_(self) -> str:
        return self.svg

    def _repr_svg_(self) -> str:
        return self.svg


class Canvas:
    def __init__(self, title: str) -> None:
        self._shapes: list[str] = []
        self._texts: list[str] = []  # in front of the shapes
        title = title if len(title) <= 96 else title[:95] + "…"
        self._write(8, 16, title, 'font-family="monospace" font-size="12.5"')

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        fill: str = "",
        is_dashed: bool = False,
    ) -> None:
        look = (
            f'fill="{fill}" fill-opacity=".4" stroke="{fill}"' if fill else 'stroke-opacity=".45"'
        )
        look += ' stroke-dasharray="3 3"' * is_dashed
        self._shapes.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {look}/>'
        )

    def rule(self, x: float, top: float, bottom: float) -> None:
        self._shapes.append(f'<path d="M{x:.1f} {top:.1f}V{bottom:.1f}" stroke-opacity=".12"/>')

    def line(self, x1: float, y1: float, x2: float, y2: float, colour: str) -> None:
        self._shapes.append(f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}"/>')

    def text(
        self, x: float, y: float, text: object, size: float = 13, room: float = _WIDTH
    ) -> None:
        """Centred on the point, and smaller if it has too little `room`."""
        size = min(size, room / (0.65 * len(str(text))))
        self._write(x, y, text, f'font-size="{size:.1f}" text-anchor="middle"')

    def label(self, y: float, text: str, size: float = 13) -> None:
        self._write(LEFT - 6, y, text, f'font-size="{size}" text-anchor="end"')

    def finish(self, bottom: float, caption: str) -> Picture:
        lines = textwrap.wrap(caption := re.sub("`(.*?)`", "\u2018\\1\u2019", caption), 104)
        for i, line in enumerate(lines):
            self._write(8, bottom + 16 + 18 * i, line, 'font-size="13"')
        height = round(bottom + 12 + 18 * len(lines))
        return Picture(
            caption,
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
            f'width="{_WIDTH}" style="max-width:100%" aria-label="{html.escape(caption)}">{_ALONE}'
            f'<g fill="none" stroke="currentColor">{"".join(self._shapes)}</g>'
            f'<g fill="currentColor" font-family="sans-serif">{"".join(self._texts)}</g></svg>',
        )

    def _write(self, x: float, y: float, text: object, look: str) -> None:
        shown = html.escape("".join(c if c.isprintable() else " " for c in str(text)))
        self._texts.append(f'<text x="{x:.1f}" y="{y:.1f}" dy=".35em" {look}>{shown}</text>')

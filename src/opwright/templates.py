"""Where the templates' sources are."""

from pathlib import Path

TEMPLATES = ("cpp", "triton", "aten")


def template_path(template: str) -> Path:
    """Return the folder that holds the sources of a template: `cpp`, `triton` or `aten`."""
    if template not in TEMPLATES:
        raise ValueError(f"unknown template {template!r}: expected one of {', '.join(TEMPLATES)}")
    package = Path(__file__).resolve().parent
    # A wheel carries the templates inside the package; an editable install finds the checkout's.
    for parent in (package / "_templates", package.parents[1]):
        folder = parent / f"extension_{template}"
        if (folder / "pyproject.toml").is_file():
            return folder
    raise FileNotFoundError(f"opwright at {package} lacks the {template} template: reinstall it")

"""How pages are shown and downloaded. A change in this package makes no tutorial run again."""

from sphinx.application import Sphinx

from scripts.sources import digest


def setup(app: Sphinx) -> None:
    from sphinxext.site import (
        downloads,
        errors,
        exercises,
        install,
        lesson,
        lexer,
        links,
        notebooks,
        plain,
        sources,
    )

    app.add_config_value("addresses", {"repository": "", "site": ""}, "env")
    # Sphinx reads every page again when a setting of this kind changes.
    shown = ["sphinxext/site", "src/opwright/exercises", "pyproject.toml"]
    app.add_config_value("site_code", digest(shown), "env")
    app.add_lexer("python", lexer.PythonWithNativeCode)
    for module in (lesson, exercises, install, sources, links, errors, notebooks, plain, downloads):
        module.setup(app)

"""The site's own Sphinx extension. docs/architecture.md says how the parts fit together."""

from typing import Any


def setup(app: Any) -> dict[str, bool]:
    # Imported here, so that a report's process, which needs none of this, starts quickly.
    from sphinxext import computed, pages, site

    app.add_config_value("course", {}, "")
    app.add_config_value("page", "", "")
    app.connect("config-inited", pages.configure, priority=1)
    app.connect("builder-inited", computed.run_reports, priority=400)
    site.setup(app)
    return {"parallel_read_safe": True}

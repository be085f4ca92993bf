from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def html():
    if not (ROOT / "_build" / "html.ok").exists():
        pytest.skip("the site is not built: run `make html`")
    return ROOT / "_build" / "html"

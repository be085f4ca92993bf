import pytest

pytest.register_assert_rewrite("sandbox")

from sandbox import Environment  # noqa: E402


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A module's folder. Everything must work in a path with a space."""
    return tmp_path_factory.mktemp("with space")


@pytest.fixture(scope="module")
def env(home):
    return Environment(home / "env")

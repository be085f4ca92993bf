"""Every entry of docs/troubleshooting.md is reproduced, or says that it needs a GPU.

To add one, write it on the page, and its reproduction in tests/troubleshooting/.
"""

import inspect
import mmap
import re
from pathlib import Path

import pytest
import torch
from troubleshooting import building, compiling, derivatives, operators, shipping, templates  # noqa: F401
from troubleshooting.entries import ERRORS, ROOT, SYMPTOMS, text_of

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
ENTRIES = re.findall(r"^### ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE, flags=re.MULTILINE | re.DOTALL)
NEEDS_A_GPU = "Not reproduced by the tests: it needs a GPU."
GPU_ONLY = [heading for heading, body in ENTRIES if NEEDS_A_GPU in body]


def matches(heading, text):
    pattern = ".*".join(re.escape(part) for part in heading.split("..."))
    return re.search(pattern, " ".join(text.split())) is not None


@pytest.fixture
def reproduce(request):
    """Call a reproduction with the fixtures that it names."""

    def call(function):
        return function(*map(request.getfixturevalue, inspect.signature(function).parameters))

    torch.manual_seed(0)
    torch.compiler.reset()
    return call


@pytest.mark.parametrize("heading", ERRORS)
def test_the_heading_is_in_the_real_error(heading, reproduce):
    try:
        text = reproduce(ERRORS[heading])
    except (Exception, SystemExit) as error:
        text = text_of(error)
    assert isinstance(text, str), "the mistake no longer fails"
    assert matches(heading, text), text


@pytest.mark.parametrize("heading", SYMPTOMS)
def test_the_symptom_shows_and_the_fix_ends_it(heading, reproduce):
    reproduce(SYMPTOMS[heading])


def test_every_entry_has_a_reproduction_or_a_reason():
    accounted = [*(f"`{heading}`" for heading in ERRORS), *SYMPTOMS, *GPU_ONLY]
    assert sorted(heading for heading, _ in ENTRIES) == sorted(accounted)
    assert len(ERRORS) >= 25


def test_every_entry_links_to_a_page():
    for heading, body in ENTRIES:
        links = re.findall(r"\{doc\}`(.+?)`", body)
        assert links, heading
        for link in links:
            script = link.replace("/course/", "tutorials/") + ".py"
            assert (ROOT / (script if link.startswith("/") else f"docs/{link}.md")).is_file(), link


@pytest.mark.skipif(torch.version.cuda is None, reason="CPU-only torch has no CUDA libraries")
@pytest.mark.parametrize("heading", GPU_ONLY)
def test_a_gpu_message_is_in_the_library_that_would_give_it(heading):
    def holds(library):
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(heading.strip("`").encode()) >= 0

    loaded = Path("/proc/self/maps").read_text()
    libraries = set(re.findall(r"/.*/lib(?:cudart|torch_cuda)\.so.*", loaded))
    assert any(map(holds, sorted(libraries, key=lambda path: Path(path).stat().st_size)))

"""Every entry of docs/troubleshooting.md is reproduced, or says that it needs a GPU.

To add one, write it on the page, and its reproduction in tests/troubleshooting/. `make test`
reproduces every fourth entry, so run this file yourself, which reproduces them all.
"""

import inspect
import mmap
import re
from pathlib import Path

import pytest
import torch
from sampling import sampled
from troubleshooting import building, compiling, derivatives, operators, shipping, templates  # noqa: F401
from troubleshooting.entries import ERRORS, ROOT, SYMPTOMS, text_of

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
ENTRIES = re.findall(r"^### ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE, flags=re.MULTILINE | re.DOTALL)
NEEDS_A_GPU = "Not reproduced by the tests: it needs a GPU."
GPU_ONLY = [heading for heading, body in ENTRIES if NEEDS_A_GPU in body]
TEXTS = {}
EACH_ERROR = sampled(ERRORS, *list(ERRORS)[::4])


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


@pytest.fixture
def real_error(reproduce):
    """Return the whole text of an entry's error. Each is reproduced once."""

    def text(heading):
        if heading not in TEXTS:
            try:
                TEXTS[heading] = reproduce(ERRORS[heading])
            except (Exception, SystemExit) as error:
                TEXTS[heading] = text_of(error)
        assert isinstance(TEXTS[heading], str), "the mistake no longer fails"
        return TEXTS[heading]

    return text


@pytest.mark.parametrize("heading", EACH_ERROR)
def test_the_heading_is_in_the_real_error(heading, real_error):
    assert matches(heading, real_error(heading)), real_error(heading)


@pytest.mark.parametrize("heading", sampled(SYMPTOMS, *list(SYMPTOMS)[::4]))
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


@pytest.mark.parametrize("heading", EACH_ERROR)
def test_search_puts_the_entry_first_for_the_real_error(heading, real_error, search):
    whole = real_error(heading).replace("extension_cpp", "my_ops")
    lines = [
        line
        for line in whole.splitlines()
        if matches(heading.replace("extension_cpp", "my_ops"), line)
    ]
    for pasted in {whole.strip(), *map(str.strip, lines[:1])}:
        assert search(pasted).first.inner_text() == f"Troubleshooting > {heading}", pasted


@pytest.mark.parametrize(
    ("pasted", "anchor"),
    [
        (
            "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
            "an-illegal-memory-access-was-encountered",
        ),
        (
            "ImportError: /opt/kv_ops/_C.so: undefined symbol: _ZN2at4_ops5zeros4callEN3c108Array",
            "undefined-symbol-zn3c10",
        ),
        ("ImportError: _C.so: undefined symbol: _Z9gelu_cudai", "undefined-symbol"),
        (
            "OSError: a.so: undefined symbol: _ZN2at6TensorD1Ev\nCould not load this library: a.so",
            "undefined-symbol-zn3c10",
        ),
        ("cannot open shared object", "libc10-so-cannot-open-shared-object-file"),
        ("jvp and jacfwd return zeros", "jvp-and-jacfwd-return-zeros"),
        (
            "There was no fake implementation registered for <CustomOpDef(kv::write)>",
            "there-was-no-fake-impl-registered-for",
        ),
        ("a log line\n" * 5000 + "Jacobian mismatch for output 0", "jacobian-mismatch-for-output"),
    ],
    ids=lambda text: text[-30:],
)
def test_search_leads_to_the_entry(search, pasted, anchor):
    assert search(pasted).first.get_attribute("href") == f"docs/troubleshooting.html#{anchor}"


def test_an_entry_that_is_only_alike_is_not_offered_beside_the_right_one(search):
    found = search("TypeError: setup_context() got an unexpected keyword argument 'inputs'")
    offered = [text for text in found.all_inner_texts() if text.startswith("Troubleshooting >")]
    assert offered == ["Troubleshooting > got an unexpected keyword argument 'inputs'"]

"""The pages agree about where each kernel ran."""

import importlib.util
import re
from html import unescape

import pytest

import extension_cpp
from opwright.kernels import states
from opwright.kernels.record import Record
from scripts.sources import ROOT
from sphinxext import template_tests

pytestmark = pytest.mark.slow  # they need the site


def text(html, page):
    source = (html / f"{page}.html").read_text()
    return " ".join(unescape(re.sub(r"<[^>]+>", "", source)).split())


def footer(html, page):
    return text(html, f"course/{page}").partition("How this page ran")[2]


@pytest.fixture(scope="module")
def records(html):
    paths = template_tests.FOLDER.glob("extension_*.json")
    return {path.stem: Record().add_json(path.read_text()) for path in paths}


def test_every_table_shows_the_recorded_states(html, records):
    kernels = [k for record in records.values() for k in record.kernels.values()]
    assert {"CPU", "CUDA"} <= {kernel.kind for kernel in kernels}
    for kernel in (kernel for kernel in kernels if not kernel.launches):
        assert kernel.states
        row = f"{kernel.kind} {states.describe(kernel.states)}"
        for page in ("index", "docs/api", "docs/kernels"):
            assert row in text(html, page), (page, kernel.name)


def test_the_support_table_has_every_overload(html, records):
    support = text(html, "docs/support")
    for name in ("mynormal.out", "scatter_add", "segment_softmax_backward", "kv_cache_write"):
        assert name in support
    assert ("attention_backward" in support) == ("extension_triton" in records)
    for state in (states.ON_THE_CPU, states.EMULATED):
        assert f"CPU tensors, and the kernels {state}." in support


def test_a_footer_tells_of_its_own_page(html, records):
    csrc = ROOT / "extension_cpp/csrc"
    build = states.describe(states.of_cuda_build(extension_cpp.build_info(), csrc))
    for page in ("cpp/cuda_kernel", "cpp/fast_cpu_kernel"):
        assert f"The CUDA library of extension_cpp was {build}." in footer(html, page)
    assert states.EMULATED in footer(html, "cpp/cuda_kernel")
    assert "used none of its CUDA kernels" in footer(html, "cpp/fast_cpu_kernel")
    assert "kernels" not in footer(html, "python/vmap")


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_triton_pages_ran_where_the_tests_did(html, records):
    kernel = records["extension_triton"].kernels["extension_triton::rms_norm", "any device"]
    for page in ("first_triton_operator", "triton_rms_norm"):
        assert f"Triton kernels {states.describe(kernel.states)}." in footer(html, f"triton/{page}")

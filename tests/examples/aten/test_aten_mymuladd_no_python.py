"""mymuladd with no Python package, and then with no Python at all."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts.sources import ROOT

APP = ROOT / "extension_aten" / "app"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def package(run_on_bare_library):
    """Check meta, vmap, compile and export on the bare library, and make an AOTInductor package."""
    folder = run_on_bare_library("""
        from torch.testing import assert_close

        class Model(torch.nn.Module):
            def forward(self, a, b):
                return ops.mymuladd(ops.mymuladd(a, b, 0.5), b, 1.0)

        a, b = torch.randn(2, 8)
        expected = (a * b + 0.5) * b + 1
        assert Model()(a.to("meta"), b.to("meta")).shape == a.shape
        assert_close(torch.vmap(Model())(a, b), expected)
        assert_close(torch.compile(Model(), fullgraph=True, dynamic=True)(a, b), expected)
        n = torch.export.Dim("n")
        program = torch.export.export(Model(), (a.clone(), b.clone()), dynamic_shapes=[(n,), (n,)])
        assert_close(program.module()(a[:5], b[:5]), expected[:5])
        quick = {
            "aot_inductor.compile_wrapper_opt_level": "O0",
            "aot_inductor.precompile_headers": False,
        }
        torch._inductor.aoti_compile_and_package(
            program, package_path="model.pt2", inductor_configs=quick
        )
    """)
    return folder / "model.pt2"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    pytest.importorskip("cmake", reason="the C++ program needs CMake: pip install cmake")
    ninja = pytest.importorskip("ninja", reason="the C++ program needs ninja: pip install ninja")
    build = tmp_path_factory.mktemp("app") / "with a space"
    cmake = [sys.executable, "-m", "cmake"]
    tools = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_MAKE_PROGRAM={ninja.BIN_DIR}/ninja"]
    subprocess.run([*cmake, "-S", APP, "-B", build, "-G", "Ninja", *tools], check=True)
    subprocess.run([*cmake, "--build", build, "--target", "mymuladd"], check=True)
    return build / "mymuladd"


def test_the_bare_library_meets_every_transform(package):
    assert package.is_file()


def test_the_program_runs_autograd_and_the_package(program, package):
    done = subprocess.run([program, package], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "result: 4.5 10.5 18.5",
        "gradient: 4 5 6",
        "package: 19 53.5 112",
    ]


def test_the_program_reports_a_missing_package(program, tmp_path):
    done = subprocess.run([program, tmp_path / "missing.pt2"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "error: " in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="ldd is a Linux tool")
def test_the_program_links_no_python(program):
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    names = [Path(line.split()[0]).name for line in listing.splitlines()]
    assert "libextension_aten.so" in names
    assert not [name for name in names if name.startswith(("libpython", "libtorch_python"))]

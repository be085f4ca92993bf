"""The stand-ins for CUB, Thrust and cuRAND. The sound cases also run on a GPU, if any."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from opwright import emulator

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::opwright.emulator.StreamWarning"),
]

SOURCE = Path(__file__).parent / "kernels" / "libraries.cu"
CASES = dict(re.findall(r"(?ms)^CASE\((\w+)\)(.*?)(?=^CASE|\Z)", SOURCE.read_text()))
KINDS = "race|out_of_bounds|wrong_device"
# What `draw` gives with the header of cuRAND 10.4 itself, compiled for the host.
NVIDIAS_NUMBERS = {
    "xorwow": [
        [3569251815, 0.0900530145, 0.37100348179050374, -0.89092895, 2.04818781638898],
        [2162943444, 0.964384198, 0.33380594041516359, 0.30590826, -0.329037390036733],
    ],
    "philox": [
        [1163829020, 0.978546619, 0.10643330495804548, 1.8181224, -1.21511716683093],
        [1212828486, 0.681704938, 0.95550258713774383, -1.3816417, 0.0771076854396445],
    ],
}


def loaded(loader, device):
    flags = ["-DUSE_CUDA", f"-DNAMESPACE={(name := f'libraries_{device}')}"]
    loader.load(name, [str(SOURCE)], extra_cuda_cflags=flags, is_python_module=False)

    def run(case):
        out = torch.zeros(256, device=device)
        getattr(torch.ops, name).run(case, torch.randperm(256, device=device).float(), out)
        return out.cpu()

    return run


@pytest.fixture(scope="module")
def emulated():
    return loaded(emulator, "cpu")


@pytest.fixture(scope="module", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, emulated):
    return emulated if request.param == "emulated" else loaded(cpp_extension, "cuda")


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("right_")])
def test_a_case_that_checks_itself(run, case):
    assert re.search("CHECK|HOLDS|<<<|load_and_store", CASES[case])
    run(case)


@pytest.mark.parametrize("generator", NVIDIAS_NUMBERS)
def test_the_random_numbers_are_nvidias(run, generator):
    expected = torch.tensor(NVIDIAS_NUMBERS[generator], dtype=torch.float64)
    found = run(generator).view(torch.float64)[:10].view(2, 5)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)  # a GPU's sine is not exact


@pytest.mark.parametrize("case", [name for name in CASES if re.match(KINDS, name)])
def test_a_fault_is_shown_at_the_users_line(emulated, case):
    with pytest.raises(emulator.KernelFault) as caught:
        emulated(case)
    assert case.startswith(caught.value.kind) and "libraries.cu:" in str(caught.value)
    for line in re.findall(r"(?m)^ *(.*// !)$", CASES[case]):
        assert line in str(caught.value)


def test_the_default_stream_is_warned_of(emulated):
    with pytest.warns(emulator.StreamWarning, match=r"(?s)cub::DeviceRadixSort .*libraries.cu:"):
        emulated("right_radix_sorts")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.exhaustive
def test_nvcc_takes_these_cases_with_nvidias_own_headers(tmp_path):
    packages = Path(torch.__file__).parents[1]
    command = [
        "nvcc",
        "-ptx",
        "-std=c++20",
        "-arch=compute_80",
        "-DUSE_CUDA",
        "-DNAMESPACE=a",
        "-w",
    ]
    command += [
        "--expt-relaxed-constexpr",
        f"-I{packages / 'torch/include'}",
        "-o",
        tmp_path / "out",
    ]
    for header in packages.glob("nvidia/*/include/curand*.h"):  # a small toolkit has none
        shutil.copy(header, tmp_path)
    result = subprocess.run([*command, f"-I{tmp_path}", SOURCE], capture_output=True, text=True)
    if re.search(r"curand_kernel.h: No such file", result.stderr):
        pytest.skip("neither the toolkit nor torch has cuRAND's headers")
    assert result.returncode == 0, result.stderr

import argparse
from pathlib import Path

import extension_cpp
from benchmarks.run import run

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--short", action="store_true", help="a few cases, as on the site")
parser.add_argument("--out", type=Path, default=Path("_build/bench"), help="folder for the results")
options = parser.parse_args()
if options.device == "cuda" and extension_cpp.kernel_device() != "cuda":
    status = extension_cpp.cuda_status()
    parser.error(f"--device cuda needs a GPU and the CUDA kernels, which are {status}")
print(run(options.device, options.short, options.out))
print(f"The table, the JSON and the plot are in {options.out}")

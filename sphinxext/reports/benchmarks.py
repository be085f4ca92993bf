"""The short run of the benchmark that the site shows."""

from benchmarks.run import run
from scripts.sources import ROOT
from sphinxext.provenance import describe_tools

if __name__ == "__main__":
    tables = run("cpu", short=True, out=ROOT / "_build" / "reports" / "bench")
    print("```{image} /_build/reports/bench/results.png")
    print(":alt: Our time over that of eager PyTorch, Inductor and the memory limit, for each case")
    print(":class: plot\n```\n")
    print(tables)
    print(describe_tools())

"""The short run of the benchmark that the site shows."""

from benchmarks.run import run
from scripts.sources import ROOT
from sphinxext.provenance import describe_tools

if __name__ == "__main__":
    out = ROOT / "_build" / "reports" / "bench"
    tables = run("cpu", short=True, out=out)
    if (out / "results.png").exists():  # there is none if the machine was too busy for every case
        print("```{image} /_build/reports/bench/results.png")
        print(":alt: Our time over that of each rival, for each case")
        print(":class: plot\n```\n")
    print(tables)
    print(describe_tools())

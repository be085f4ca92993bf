"""Audits every operator of the templates, and prints the outcomes as a table."""

import importlib.util
import os
import sys
from typing import Any

import torch
import torch.nn.functional as F

import opwright
from benchmarks.tables import markdown
from sphinxext.provenance import describe_run

GPU = torch.cuda.is_available()
os.environ["TRITON_INTERPRET"] = "0" if GPU else "1"  # before the audit loads, and with it Triton


def cases(device: str) -> dict[str, tuple[tuple[Any, ...], Any]]:
    """A sample and a reference for each operator's name."""
    a, b, out = (torch.randn(4, 6, device=device) for _ in range(3))

    def add_out(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        torch.add(a, b, out=out)

    return {
        "mymuladd": ((a, b, 0.5), lambda a, b, c: a * b + c),
        "mymul": ((a, b), torch.mul),
        "myadd_out": ((a, b, out), add_out),
        "rms_norm": ((a, b[0].clone(), 1e-6), lambda x, w, eps: F.rms_norm(x, w.shape, w, eps)),
        "mysquare": ((a,), torch.square),
        "mynormal": ((0.0, 1.0, [4, 6]), None),
    }


def main() -> None:
    torch.manual_seed(0)
    for template in ("extension_cpp", "extension_triton", "extension_aten"):
        print(f"## {template}\n")
        if template == "extension_triton" and not importlib.util.find_spec("triton"):
            print("This audit was **not run**, because Triton is not installed.\n")
            continue
        package = importlib.import_module(template)
        device = "cuda" if GPU and template != "extension_aten" else "cpu"
        reports = {}
        for name, (sample, reference) in cases(device).items():
            if hasattr(package.ops, name):
                op = getattr(getattr(torch.ops, template), name).default
                reports[name] = opwright.audit(op, [sample], reference)
                if not reports[name].ok:
                    sys.exit(str(reports[name]))

        checks = next(iter(reports.values())).outcomes
        rows = [[f"`{check}`", *(r[check].outcome for r in reports.values())] for check in checks]
        print(markdown(["Check", *(f"`{name}`" for name in reports)], rows))
        print(":::{dropdown} Why a check is unsupported or was not run\n")
        for name, report in reports.items():
            for finding in report.findings:
                if finding.outcome != "passed":
                    message = " ".join(finding.message.split()).replace("<", r"\<")
                    print(f"- `{name}`, `{finding.check}`: {message}")
        print(":::\n")
    print(describe_run())


if __name__ == "__main__":
    main()

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opwright.exercises.judging import Wrong, passes


def check(file: Any) -> str:
    x = torch.tensor([7.0, 7, 2, 7, 7, 7, 5])
    passed = passes(["fake", "dynamic_shapes"], file.runs, (x,), None)
    graph: Any = make_fx(lambda x: file.runs(x), tracing_mode="symbolic")(x).graph
    values, lengths = (node.meta["val"].shape[0] for node in graph.output_node().args[0])
    if not statically_known_true(values == lengths):
        raise Wrong("The results have two unknown sizes, but should share one.")
    for length in (0, 1, 5, 100_000):  # compiled code tests what the fake kernel has promised
        torch.compiler.reset()
        try:
            torch.compile(file.runs, backend="eager", fullgraph=True)(torch.arange(length))
        except RuntimeError as error:
            raise Wrong(f"Compiled, it fails on {length:,} different values: {error}") from None
    return passed

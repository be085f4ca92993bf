from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from opwright.exercises.judging import Wrong, passes


def check(file: Any) -> str:
    x = torch.tensor([7.0, 7, 2, 7, 7, 7, 5])
    passed = passes(["fake", "dynamic_shapes"], file.runs, (x,), None)
    with torch.no_grad():
        graph: Any = make_fx(lambda x: file.runs(x), tracing_mode="symbolic")(x).graph
    values, lengths = (len_of(node) for node in graph.output_node().args[0])
    if values != lengths:
        raise Wrong(
            f"The results have two unknown sizes, {values} and {lengths}, but should share one."
        )
    return passed


def len_of(node: Any) -> str:
    return str(node.meta["val"].shape[0])

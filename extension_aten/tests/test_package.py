"""What holds whichever operators the project has."""

import torch

from extension_aten import ops


def test_the_package_names_every_public_operator():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        short = rest.partition(".")[0]
        if namespace == "extension_aten" and not short.startswith("_"):
            assert hasattr(ops, short), f"add {short} to ops.py"

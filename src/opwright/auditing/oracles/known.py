"""Where PyTorch's own operators depart from the rules, by design or as a known limit.

Such a finding is still shown, as ignored, with the reason. No other namespace gets this.
"""

import re

from opwright.auditing.target import Target

_DERIVATIVES = "backward|double_backward|forward_ad|mutation_grad"

# The checks, the operators' names, and the reason.
_DEPARTURES = [
    ("dynamic_shapes", ".*", "many built-in operators specialise a size"),
    (
        _DERIVATIVES,
        "_?embedding.*|_?fake_quantize.*|_?ctc_loss|normal|_standard_gamma|_sample_dirichlet",
        "its gradient is by design not the derivative of its result",
    ),
    (
        "mutation|mutation_grad|version_counter|opcheck",
        ".*(batch|instance)_norm.*|rrelu_with_noise",
        "it updates its buffers behind autograd's back",
    ),
    ("vmap", "grid_sampler.*|.*(batch|instance)_norm.*", "its rule needs the batch at dimension 0"),
    (
        "layouts|fake|dtype_.*|inference_mode",
        "_?embedding_bag.*",
        "its further outputs are scratch",
    ),
    ("dtype_b?float16", "histc|histogram", "it counts in the input's dtype"),
    ("dtype_b?float16", "(linalg_)?matrix_exp", "its CPU kernel has a fault in half precision"),
    ("func_grad", "_?cdist.*", "the batching rule of its backward has a fault"),
    ("fake", "_?unique.*", "its fake gives indices the input's dtype in some releases"),
    ("aliasing|opcheck", "_?unsafe_.*|lift.*|set", "it returns a view that its schema omits"),
    (
        "layouts|backward_layouts|vmap|sizes|dtype_.*",
        "as_strided.*|_reshape_alias.*|resize.*|set|is_contiguous|is_set_to|(sym_)?st(ride|orage).*",
        "its result depends on the memory layout by design",
    ),
    (
        "dtype_.*",
        "view|view_copy|nextafter|nan_to_num|linalg_(matrix_rank|pinv|lstsq)",
        "its result depends on the dtype by design",
    ),
    (
        "layouts|backward_layouts|vmap|sizes|dtype_.*",
        "_?(linalg_)?(svd|eig|eigh|eigvals|qr)",
        "the signs and order of its results are not unique",
    ),
]


def known_departure(target: Target, check: str) -> str | None:
    if not target.builtin or not target.name.startswith("aten::"):
        return None
    name = target.name.removeprefix("aten::").partition(".")[0].removesuffix("_")
    for checks, names, reason in _DEPARTURES:
        if re.fullmatch(checks, check) and re.fullmatch(names, name):
            return reason
    return None

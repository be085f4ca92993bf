"""Settings only. The site's own code is in sphinxext/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from sphinxext.site.addresses import find_addresses

# Where the repository and the site are: from REPOSITORY_URL, or else from the git remote.
addresses = find_addresses()

project = "Opwright"
copyright = "The Opwright contributors. MIT licence. Independent of the PyTorch project"

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx_copybutton",
    "sphinx_design",
    "sphinx_gallery.gen_gallery",
    "sphinxext",
]
include_patterns = ["index.md", "docs/*.md", "course/**"]
exclude_patterns = [".*", "_build", "extension_*", "**/sg_execution_times.rst"]
# It objects to a space anywhere in the checkout's path, which no link contains.
suppress_warnings = ["sphinx_gallery.space_in_filename"]
default_role = "literal"
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints_format = "short"
python_use_unqualified_type_names = True
# Error messages and flags must read as they are typed.
smartquotes = False

# The order of the course. A page is tutorials/PART/NAME.py.
course = {
    "start": ["do_you_need_one", "your_extension"],
    "python": [
        "first_operator",
        "fake_kernels",
        "data_dependent_shapes",
        "autograd",
        "arguments",
        "mutation",
        "vmap",
        "forward_mode",
        "autocast",
        "randomness_and_effects",
    ],
    "cpp": [
        "first_cpp_operator",
        "first_cuda_operator",
        "finding_faults",
        "indices_and_ragged_rows",
        "kv_cache",
        "fast_cpu_kernel",
        "matmul",
        "tensor_cores",
        "cuda_kernel",
        "everything_in_cpp",
        "factory_and_out",
    ],
    "triton": ["first_triton_operator", "triton_rms_norm", "attention"],
    "beyond": ["foreign_kernels", "operators_with_state", "into_a_model"],
    "ship": [
        "testing",
        "export_and_aotinductor",
        "export_to_onnx",
        "scaling_out",
        "packaging_a_wheel",
        "train_a_transformer",
    ],
}

sphinx_gallery_conf = {
    "examples_dirs": "tutorials",
    "gallery_dirs": "course",
    "filename_pattern": r"\.py$",
    "abort_on_example_error": True,
    "capture_repr": (),
    "download_all_examples": False,
    "image_scrapers": ("matplotlib", "sphinxext.pictures.scrape"),
    "image_srcset": ["2x"],
    "inspect_global_variables": False,
    "remove_config_comments": True,
    "reset_modules": (),  # each page has a process of its own
    "show_signature": False,
    "thumbnail_size": (560, 280),
    "write_computation_times": False,
    "min_reported_time": 10**6,  # the footer gives the time
}

html_theme = "furo"
html_title = "Opwright"
html_favicon = "_static/favicon.svg"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["site.js"]
html_show_sourcelink = False
html_copy_source = False
html_theme_options = {
    "light_css_variables": {
        "color-brand-primary": "#a8400f",
        "color-brand-content": "#a8400f",
        "color-brand-visited": "#a8400f",
    },
    "dark_css_variables": {
        "color-brand-primary": "#ff9e64",
        "color-brand-content": "#ff9e64",
        "color-brand-visited": "#ff9e64",
    },
}
copybutton_selector = "div:not(.sphx-glr-script-out, .no-copy) > div.highlight pre"

"""Records where each kernel of a package runs, and finds the kernels that no test would catch."""

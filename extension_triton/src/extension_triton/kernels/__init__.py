"""The Triton kernels. The module of the same name in `ops` launches them."""

"""Compiles CUDA source with the host's compiler, and runs it on CPU tensors."""

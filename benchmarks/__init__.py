"""Times the operators beside eager PyTorch, Inductor and the memory limit: `make bench`."""

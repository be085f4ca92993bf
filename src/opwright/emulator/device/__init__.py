"""The GPUs of `opwright emulate`, which are real to PyTorch. Read device.cpp first."""

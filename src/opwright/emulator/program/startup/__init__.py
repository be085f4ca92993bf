"""This folder is on the PYTHONPATH of the programs that an emulated program starts."""

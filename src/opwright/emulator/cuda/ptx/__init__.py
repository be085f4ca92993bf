"""Translates inline PTX into calls of the functions in include/opwright/ptx."""

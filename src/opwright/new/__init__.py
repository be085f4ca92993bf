"""`opwright new`: copy a template under a new name."""

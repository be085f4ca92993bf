"""`opwright new`, `add` and `update`: start a project from a template, and look after it."""

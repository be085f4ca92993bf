"""`opwright emulate`: runs a program that was written for a GPU, and pretends that there is one."""

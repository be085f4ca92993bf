"""`opwright exercise`. Each folder of data/ is one exercise; docs/writing.md has the format."""
